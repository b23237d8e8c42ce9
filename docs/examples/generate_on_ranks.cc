// Continues a text with a model whose heads and experts are spread over MPI's ranks.
//
//   mpirun -n 2 generate_on_ranks MODEL TEXT

#include <nybble/models.h>
#include <nybble/mpi_communicator.h>
#include <nybble/registry.h>

#include <iostream>

#include "status_macros.h"

// Every rank makes the same calls, and gets the same results.
absl::Status Continue(const char* path, const char* text) {
  ASSIGN_OR_RETURN(backend, nybble::CreateBackend("cpu"));
  ASSIGN_OR_RETURN(ranks, nybble::AdoptMpiCommunicator(*backend, MPI_COMM_WORLD));
  ASSIGN_OR_RETURN(model, nybble::LanguageModel::Load(*backend, path, {.communicator = ranks}));
  ASSIGN_OR_RETURN(engine, nybble::Engine::Create(model, {.sequences = 1}));
  ASSIGN_OR_RETURN(prompt, model.Tokenize(text));
  ASSIGN_OR_RETURN(output, engine.Generate({.prompt = prompt, .most_tokens = 50}));
  if (ranks.rank() == 0) std::cout << output.text << "\n";
  return absl::OkStatus();
}

int main(int argc, char** argv) {
  if (argc != 3) return std::cerr << "usage: generate_on_ranks MODEL TEXT\n", 2;
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  const absl::Status status = Continue(argv[1], argv[2]);
  if (!status.ok()) std::cerr << status << "\n";
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}
