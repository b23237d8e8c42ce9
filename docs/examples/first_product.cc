// Multiplies a row of ones by a model's quantized matrix. Usage: first_product MODEL TENSOR
#include <nybble/nybble.h>

#include <algorithm>
#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  // For brevity, value() throws where a real program would handle the status.
  const auto backend = nybble::CreateBackend("auto").value();
  const auto model = nybble::ModelFile::Open(argv[1]).value();
  const auto weights = backend->Pack(model.Source(argv[2]).value()).value();

  // Both the host and the device can reach pinned memory.
  const auto k = weights.info().inputs, n = weights.info().outputs;
  const auto memory = backend->Allocate((k + n) * 4, nybble::MemoryKind::kPinned).value();
  const auto row = memory.View(nybble::DType::kF32, 1, k + n);
  auto* values = static_cast<float*>(row.data);
  std::fill_n(values, k, 1.0F);

  auto stream = backend->CreateStream().value();
  absl::Status status = stream.Run(nybble::Linear{weights, row.Columns(0, k), row.Columns(k, n)});
  status.Update(stream.Synchronize());
  if (!status.ok()) return std::cerr << status << "\n", 1;
  std::cout << values[k] << "\n";
}
