// Streams, events and graphs.

#include "bindings/c/boundary.h"
#include "bindings/c/operations.h"

struct NybbleStream {
  nybble::Stream value;
};
struct NybbleEvent {
  nybble::Event value;
};
struct NybbleGraph {
  nybble::Graph value;
};

namespace nybble::c_api {
namespace {

// Calls `use` with the layer's own struct and the workspace.
template <typename Use>
NybbleStatus* WithLayer(NybbleStream* stream, const NybbleFeedForward* layer, void* workspace,
                        std::size_t size, const Use& use) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(layer)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto memory,
                            SpanOf(static_cast<std::byte*>(workspace), size, "workspace"));
    NYBBLE_ASSIGN_OR_RETURN(const Layer converted, ReadLayer(layer));
    return std::visit([&](const auto& each) { return use(each, memory); }, converted);
  });
}

}  // namespace

extern "C" {

NYBBLE_API NybbleStatus* nybble_stream_create(NybbleBackend* backend, NybbleStream** stream) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(stream)},
              [&] { return NewHandle(backend->value->CreateStream(), stream); });
}

NYBBLE_API NybbleStatus* nybble_stream_adopt(NybbleBackend* backend, void* native_handle,
                                             NybbleStream** stream) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(stream)}, [&] {
    return NewHandle(backend->value->CreateStream({.adopt = native_handle}), stream);
  });
}

NYBBLE_API void* nybble_stream_native_handle(const NybbleStream* stream) {
  return stream != nullptr ? stream->value.native_handle() : nullptr;
}

NYBBLE_API NybbleStatus* nybble_stream_synchronize(NybbleStream* stream) {
  return Call({NYBBLE_REQUIRED(stream)}, [&] { return stream->value.Synchronize(); });
}

NYBBLE_API void nybble_stream_destroy(NybbleStream* stream) { delete stream; }

NYBBLE_API NybbleStatus* nybble_stream_run(NybbleStream* stream, const void* operation) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(operation)}, [&] {
    return WithOperation(operation, [&](const Operation& op) { return stream->value.Run(op); });
  });
}

NYBBLE_API NybbleStatus* nybble_stream_reserve(NybbleStream* stream, const void* operation) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(operation)}, [&] {
    return WithOperation(operation, [&](const Operation& op) { return stream->value.Reserve(op); });
  });
}

NYBBLE_API NybbleStatus* nybble_scratch_bytes(const NybbleBackend* backend, const void* operation,
                                              size_t* size) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(operation), NYBBLE_REQUIRED(size)}, [&] {
    return WithOperation(operation, [&](const Operation& op) {
      return Store(backend->value->ScratchBytes(op), size);
    });
  });
}

NYBBLE_API NybbleStatus* nybble_stream_run_with_scratch(NybbleStream* stream, const void* operation,
                                                        void* scratch, size_t size) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(operation)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto memory,
                            SpanOf(static_cast<std::byte*>(scratch), size, "scratch"));
    return WithOperation(operation,
                         [&](const Operation& op) { return stream->value.Run(op, memory); });
  });
}

NYBBLE_API NybbleStatus* nybble_stream_record(NybbleStream* stream, NybbleEvent** event) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(event)},
              [&] { return NewHandle(stream->value.Record(), event); });
}

NYBBLE_API NybbleStatus* nybble_stream_wait(NybbleStream* stream, const NybbleEvent* event) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(event)},
              [&] { return stream->value.Wait(event->value); });
}

NYBBLE_API NybbleStatus* nybble_event_synchronize(const NybbleEvent* event) {
  return Call({NYBBLE_REQUIRED(event)}, [&] { return event->value.Synchronize(); });
}

NYBBLE_API void nybble_event_destroy(NybbleEvent* event) { delete event; }

NYBBLE_API NybbleStatus* nybble_stream_begin_capture(NybbleStream* stream) {
  return Call({NYBBLE_REQUIRED(stream)}, [&] { return stream->value.BeginCapture(); });
}

NYBBLE_API NybbleStatus* nybble_stream_end_capture(NybbleStream* stream, NybbleGraph** graph) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(graph)},
              [&] { return NewHandle(stream->value.EndCapture(), graph); });
}

NYBBLE_API NybbleStatus* nybble_stream_replay(NybbleStream* stream, const NybbleGraph* graph) {
  return Call({NYBBLE_REQUIRED(stream), NYBBLE_REQUIRED(graph)},
              [&] { return stream->value.Replay(graph->value); });
}

NYBBLE_API void nybble_graph_destroy(NybbleGraph* graph) { delete graph; }

NYBBLE_API NybbleStatus* nybble_layer_workspace_bytes(const NybbleFeedForward* layer,
                                                      size_t* size) {
  return Call({NYBBLE_REQUIRED(layer), NYBBLE_REQUIRED(size)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const Layer converted, ReadLayer(layer));
    return Store(std::visit([](const auto& each) { return WorkspaceBytes(each); }, converted),
                 size);
  });
}

NYBBLE_API NybbleStatus* nybble_stream_reserve_layer(NybbleStream* stream,
                                                     const NybbleFeedForward* layer,
                                                     void* workspace, size_t size) {
  return WithLayer(stream, layer, workspace, size, [&](const auto& each, auto memory) {
    return ReserveLayer(stream->value, each, memory);
  });
}

NYBBLE_API NybbleStatus* nybble_stream_run_layer(NybbleStream* stream,
                                                 const NybbleFeedForward* layer, void* workspace,
                                                 size_t size) {
  return WithLayer(stream, layer, workspace, size, [&](const auto& each, auto memory) {
    return RunLayer(stream->value, each, memory);
  });
}

}  // extern "C"
}  // namespace nybble::c_api
