#include "api/expand_arguments.h"

#include "api/arguments.h"

namespace thrud::api {
namespace {

constexpr int kMaxSpans = 1 << 16;

// A lane of the GPU stores 16 bytes at a time. The CPU asks the same, so that it can stand in.
Tensor checked_rows(const thrud_tensor* given, const char* name) {
  constexpr int kStoreBytes = 16;
  const Tensor rows = checked_tensor(given, name);
  check_alignment(rows.data, kStoreBytes, name);
  require(rows.token_stride % kStoreBytes == 0 && rows.head_stride % kStoreBytes == 0, name,
          "'s strides must be multiples of ", kStoreBytes, " bytes");
  return rows;
}

}  // namespace

ExpandProblem checked_expand(const thrud_expand_args* args) {
  const thrud_expand_args given = read_struct(args, "args");
  const Cache cache = checked_cache(given.cache);
  const Tensor k = checked_rows(given.k, "k");
  const Tensor v = checked_rows(given.v, "v");
  check_shape(k, "k", k.tokens, cache.kv_heads, cache.head.key_dim);
  check_shape(v, "v", k.tokens, cache.kv_heads, cache.head.value_dim);
  require(v.dtype == k.dtype, "v has dtype ", dtype_name(v.dtype), " but k ", dtype_name(k.dtype));
  require(given.span_count >= 0 && given.span_count <= kMaxSpans, "span_count is ",
          given.span_count, " but must be 0 to ", kMaxSpans);
  require(given.requests >= 0, "requests is negative (", given.requests, ")");
  require(given.max_pages >= 0, "max_pages is negative (", given.max_pages, ")");
  require(given.page_table_stride >= 0 && given.page_table_stride <= INT32_MAX,
          "page_table_stride is ", given.page_table_stride, " but must be 0 to ", INT32_MAX);

  static_assert(sizeof(Span) == 4 * sizeof(int32_t));
  const int32_t* spans = checked_array(given.spans, given.span_count > 0, "spans");
  const int64_t covered = int64_t{given.max_pages} * cache.page_size;
  return {
      .cache = cache,
      .k = k,
      .v = v,
      .spans = reinterpret_cast<const Span*>(spans),
      .page_table =
          checked_array(given.page_table, given.requests > 0 && covered > 0, "page_table"),
      .page_table_stride = given.page_table_stride != 0 ? given.page_table_stride : given.max_pages,
      .span_count = given.span_count,
      .requests = given.requests,
      .max_length = static_cast<int32_t>(std::min<int64_t>(covered, kMaxLength))};
}

void check_spans(const ExpandProblem& problem) {
  int64_t free_row = 0;
  for (int index = 0; index < problem.span_count; ++index) {
    const Span span = problem.spans[index];
    const int64_t end_row = int64_t{span.row} + span.tokens;
    require(span.row >= free_row && span.tokens >= 0 && end_row <= problem.k.tokens, "spans[",
            index, "] has ", span.tokens, " tokens at row ", span.row,
            ", but must lie between row ", free_row, " and k's ", problem.k.tokens, " tokens");
    free_row = end_row;
    require(span.request >= 0 && span.request < problem.requests, "spans[", index,
            "] names request ", span.request, " but the page_table has ", problem.requests);
    require(span.position >= 0 && span.position <= problem.max_length - span.tokens, "spans[",
            index, "] has ", span.tokens, " tokens at position ", span.position,
            " but the page_table covers ", problem.max_length);
    for (int row = span.row; row < end_row; ++row) {
      const RowSource source = source_of_row(problem, row);
      require(source.cached, "the page_table gives request ", span.request, " page id ",
              source.place.page, " but the cache has ", problem.cache.num_pages, " pages");
    }
  }
}

}  // namespace thrud::api
