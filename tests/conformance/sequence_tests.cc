// A graph gives the bits that its operations give one by one, whatever a backend fuses. The other
// tests hold those to the reference.

#include "tests/conformance/sequences.h"

namespace nybble::testing::conformance {
namespace {

void Check(Harness& harness, const DecodeCase& test, Code expected = Code::kOk) {
  SCOPED_TRACE(absl::StrFormat("%d heads of %d, and a first length of %d", test.heads,
                               test.head_size, test.lengths.front()));
  Sequence sequence(harness);
  AddDecode(test, sequence);
  sequence.ExpectReplayIsAlike(expected);
}

void Check(Harness& harness, const ExpertsCase& test, Code expected = Code::kOk) {
  SCOPED_TRACE(absl::StrFormat("%d tokens, %d of %d", test.tokens, test.top, test.experts));
  Sequence sequence(harness);
  AddExperts(test, sequence);
  sequence.ExpectReplayIsAlike(expected);
}

CONFORMANCE_TEST(Sequences, DecodeAtEveryLength) {
  for (const int length : {1, 2, 16, 17, 64, 65, 129, 511, 512})
    Check(harness, DecodeCase{.lengths = {length}, .has_norm = length % 2 == 0});
  Check(harness, DecodeCase{.lengths = {1500}, .head_size = 64, .capacity = 2048});
  Check(harness, DecodeCase{.lengths = {2100}, .head_size = 64, .capacity = 2112});
  for (const int window : {1, 40, 200})
    Check(harness, DecodeCase{.lengths = {300}, .window = window});
}

CONFORMANCE_TEST(Sequences, DecodeEveryKindOfHead) {
  for (const int head_size : {64, 96, 128, 256}) {
    for (const int heads : {2, 14, 16, 24}) {
      Check(harness, DecodeCase{.heads = heads,
                                .kv_heads = 2,
                                .head_size = head_size,
                                .rotated_size = heads == 14 ? 32 : 0,
                                .pairs = heads == 16 ? RopePairs::kInterleaved : RopePairs::kHalves,
                                .has_norm = heads != 2,
                                .has_extras = heads % 8 == 0,
                                .capacity = 128});
    }
  }
}

CONFORMANCE_TEST(Sequences, DecodeBatchesWithGaps) {
  Check(harness, DecodeCase{.lengths = {70, 0, 128}, .has_norm = true, .capacity = 128});
  Check(harness, DecodeCase{.lengths = {0, 0}, .capacity = 128});
  Check(harness, DecodeCase{.lengths = {5, 129}, .capacity = 128}, Code::kInvalidArgument);
}

CONFORMANCE_TEST(Sequences, DecodeWhereOperationsDependOnEachOther) {
  Check(harness, DecodeCase{.turns_in_place = true});
  Check(harness, DecodeCase{.overwrites_queries = true});
  Check(harness, DecodeCase{.lengths = {200, 7}, .copies_lengths = true});
}

CONFORMANCE_FORMAT_TEST(Sequences, ExpertsOfOneToken) {
  Check(harness, ExpertsCase{.format = format, .experts = 4, .top = 2, .outputs = 40});
}

CONFORMANCE_TEST(Sequences, ExpertsInEveryShape) {
  for (const int top : {1, 3, 8, 10}) {
    Check(harness, ExpertsCase{.experts = 33, .top = top, .renormalize = top != 3});
  }
  for (const DType type : kFloatTypes) {
    Check(harness, ExpertsCase{.outputs = 256, .type = type, .has_bias = true});
  }
  Check(harness,
        ExpertsCase{.experts = 6, .top = 3, .width = 768, .outputs = 33, .accumulate = false});
  Check(harness, ExpertsCase{.tokens = 2});
  Check(harness, ExpertsCase{.overwrites_logits = true});
}

CONFORMANCE_TEST(Sequences, ExpertsThatTheApplicationChose) {
  Check(harness, ExpertsCase{.choices = {9, 2, 9, 15}});
  Check(harness, ExpertsCase{.choices = {9, -1, 3, 16}}, Code::kInvalidArgument);
  Check(harness, ExpertsCase{.choices = {-1, -1, 16, 16}}, Code::kInvalidArgument);
}

CONFORMANCE_TEST(Sequences, DecodeAfterItsProjections) {
  Check(harness, DecodeCase{.has_norm = true, .projects = true});
}

CONFORMANCE_TEST(Racecheck, Sequences) {
  Check(harness, DecodeCase{.lengths = {150, 0}, .heads = 8, .has_norm = true, .layout = kExact});
  Check(harness, DecodeCase{.projects = true, .layout = kExact});
  Check(harness, ExpertsCase{.experts = 8, .width = 512, .layout = kExact});
}

}  // namespace
}  // namespace nybble::testing::conformance
