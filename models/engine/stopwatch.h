#ifndef NYBBLE_MODELS_ENGINE_STOPWATCH_H_
#define NYBBLE_MODELS_ENGINE_STOPWATCH_H_

#include <chrono>

namespace nybble::models {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_STOPWATCH_H_
