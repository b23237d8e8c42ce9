"""Tiny models of transformers, and checkpoints of them as other projects write those."""

import json
import re
import types

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble

VOCABULARY = 96
IDS = torch.tensor([[5, 17, 3, 88, 41, 9, 60, 23], [7, 7, 95, 30, 4, 52, 11, 64]])
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def tiny(model_type, **settings):
    """Its norms and biases are random too, so that a mistake in any of them shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 10
    return model


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits.float().cpu()


def assert_same_logits(model, expected, tolerance=1e-4):
    found, wanted = logits(model), logits(expected)
    assert (found - wanted).norm() <= tolerance * wanted.norm()


def matrices_in_floats(model):
    return {name.split(".")[-2] for name, each in model.named_parameters() if each.dim() > 1}


def write_gguf(path, architecture, model, keys=(), extra=(), formats=(), shard_tensors=0):
    """`formats` is by a part of a tensor's name. Settings come from `keys` or the model."""
    config = model.config
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    settings = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 96),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 10000.0,
    }
    for key, value in (settings | dict(keys)).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    add_vocabulary(writer)
    formats = dict(formats) | {"token_embd": "Q8_0", "attn_v": "Q8_0", "": "Q4_0"} | dict(formats)
    for name, values in (gguf_tensors(architecture, model) | dict(extra)).items():
        if values.ndim == 1 or values.shape[-1] % 32 or "gate_inp" in name:
            writer.add_tensor(name, np.ascontiguousarray(values))
            continue
        format = next(format for part, format in formats.items() if part in name)
        rows = nybble.quantize(values, format).read_bytes()
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer):
    letters = [chr(code) for code in range(33, 33 + VOCABULARY - 6)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["<pad>", "<s>", "</s>", "Ġ", "Ċ", "Ġa", *letters])
    writer.add_token_types([3] * 3 + [1] * (VOCABULARY - 3))
    writer.add_token_merges(["Ġ a", "Ġ a"])
    writer.add_pad_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def gguf_tensors(architecture, model):
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.squeeze().numpy()
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if name.endswith("experts.gate_up_proj"):
            gate, up = np.split(values, 2, axis=1)
            tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
        elif name.endswith("experts.down_proj"):
            tensors[f"{block}.ffn_down_exps.weight"] = values
        elif name.endswith("dt_bias"):
            tensors[f"{block}.ssm_dt.bias"] = values
        elif name.endswith("A_log"):
            tensors[f"{block}.ssm_a"] = -np.exp(values)
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def decoded_by_transformers(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, **({"dtype": torch.float32} | options)
    )


def nibbles(codes, order=range(8)):
    """Packs the last axis into int32, of which nibble i has code order[i] of each eight."""
    eights = codes.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int().contiguous()


def write_grouped(folder, model, method):
    """Writes "gptq", "act-order" or "awq" in groups of 32. Returns transformers' model of it."""
    model.save_pretrained(folder)
    floats, packed = load_file(folder / "model.safetensors"), {}
    for name in [each for each in floats if re.search(r"(_proj|\.w\d)\.weight", each)]:
        outputs, inputs = floats[name].shape
        groups = torch.arange(inputs) // 32
        groups = groups[torch.randperm(inputs)] if method == "act-order" else groups
        codes, zeros = (
            torch.randint(16, (inputs, outputs)),
            torch.randint(6, 10, (inputs // 32, outputs)),
        )
        scales = (0.01 + torch.rand(zeros.shape) / 50).half()
        floats[name] = (scales.float()[groups] * (codes - zeros[groups])).T.contiguous()
        if method == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": nibbles(codes, order), "qzeros": nibbles(zeros, order)}
        else:
            parts = {"qweight": nibbles(codes.T).T.contiguous(), "qzeros": nibbles(zeros - 1)}
            parts["g_idx"] = groups.int()
        packed[name] = parts | {"scales": scales}
    save_file(floats, folder / "model.safetensors")
    decoded = type(model).from_pretrained(folder, disable_mmap=True)
    for name, parts in packed.items():
        del floats[name]
        floats |= {name.removesuffix("weight") + key: each for key, each in parts.items()}
    save_file(floats, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "sym": False, "desc_act": method == "act-order"}
    if method == "awq":
        settings = {"quant_method": "awq", "zero_point": True, "version": "gemm"}
    edit_config(folder, quantization_config=settings | {"bits": 4, "group_size": 32})
    return decoded


def write_compressed_tensors(folder, model):
    """With that project's compressor."""
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        scale = weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7
        parts = PackedQuantizationCompressor.compress(
            {"weight": weight, "weight_scale": scale}, scheme
        )
        tensors |= {name.removesuffix("weight") + key: each for key, each in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = QuantizationConfig(
        config_groups={"all": scheme},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    edit_config(folder, quantization_config=config.model_dump(mode="json"))


def write_fp8(folder, model):
    """With transformers' quantizer, in blocks of 16 x 32."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    matrices = {name: each for name, each in tensors.items() if name.endswith("_proj.weight")}
    save_file(tensors | quantizer.convert(matrices), folder / "model.safetensors")
    edit_config(folder, quantization_config=config.to_dict())


def write_mxfp4_experts(folder, model):
    """As gpt-oss has them, but of random bytes."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [each for each in tensors if re.search(r"experts\.\w+_proj$", each)]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def float_twin(model, original):
    """A copy of `original` with the values that `model` holds."""
    twin = type(original)(original.config).eval()
    for name, parameter in twin.named_parameters():
        module, _, attribute = name.rpartition(".")
        held = getattr(model.get_submodule(module), attribute)
        if isinstance(held, torch.nn.Module):
            held = torch.cat([torch.from_numpy(each._source().dequantize()) for each in held.parts])
            held = held.mT if model.get_submodule(module).is_transposed else held
        parameter.data = held.detach().clone()
    return twin
