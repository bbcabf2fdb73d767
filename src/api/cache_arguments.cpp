#include "api/arguments.h"

namespace thrud::api {
namespace {

constexpr int kMaxHeads = 4096;
constexpr int kMaxPageSize = 1 << 24;
constexpr int64_t kMaxCacheBytes = int64_t{1} << 48;
constexpr int kCopyBytes = 16;

struct SideNames {
  const char* data;
  const char* page_stride;
  const char* head_stride;
  const char* token_stride;
};

constexpr SideNames kKeyNames{"cache.k", "cache.k_page_stride", "cache.k_head_stride",
                              "cache.k_token_stride"};
constexpr SideNames kValueNames{"cache.v", "cache.v_page_stride", "cache.v_head_stride",
                                "cache.v_token_stride"};

// A stride that is never taken may hold anything, as PyTorch's often do.
int64_t checked_stride(int64_t stride, int count, int64_t least, const char* name) {
  if (count == 1) return 0;
  require(stride % kCopyBytes == 0, name, " is ", stride, " bytes, but must be aligned to ",
          kCopyBytes);
  require(stride >= least, name, " is ", stride, " bytes, but must be at least ", least);
  require(stride <= kMaxCacheBytes / count, name, " ", stride, " reaches past 2^48 bytes");
  return stride;
}

// `run` is the bytes that are contiguous: a row, or a packed page's blocks for one head.
CacheSide checked_side(const thrud_cache& cache, const SideNames& names, void* data,
                       int64_t page_stride, int64_t head_stride, int64_t run) {
  require(data != nullptr, names.data, " is null");
  check_alignment(data, kCopyBytes, names.data);
  CacheSide side{};
  side.data = static_cast<uint8_t*>(data);
  side.page_stride = checked_stride(page_stride, cache.num_pages, run, names.page_stride);
  side.head_stride = checked_stride(head_stride, cache.kv_heads, run, names.head_stride);
  return side;
}

CacheSide checked_plain_side(const thrud_cache& cache, const SideNames& names, void* data,
                             int64_t page_stride, int64_t head_stride, int64_t token_stride,
                             int row) {
  CacheSide side = checked_side(cache, names, data, page_stride, head_stride, row);
  side.token_stride = checked_stride(token_stride, cache.page_size, row, names.token_stride);
  side.block_stride = kBlockTokens * side.token_stride;
  return side;
}

int32_t checked_dim(int64_t dim, const char* name) {
  if (dim < 0 || dim > kMaxHeadDim || !is_head_dim(static_cast<int>(dim))) {
    fail(Fault::kUnsupported, name, " ", dim,
         " is not supported (a multiple of 16 from 32 to 256, or 512)");
  }
  return static_cast<int32_t>(dim);
}

}  // namespace

Format checked_format(thrud_format format) {
  if (format < 0 || format >= kFormatCount) {
    fail(Fault::kUnsupported, "format ", format, " is not known (ids are 0 to ", kFormatCount - 1,
         ")");
  }
  return static_cast<Format>(format);
}

HeadShape checked_head(int kv_heads, int head_dim, int64_t v_head_dim) {
  require(kv_heads > 0 && kv_heads <= kMaxHeads, "kv_heads is ", kv_heads, " but must be 1 to ",
          kMaxHeads);
  return {checked_dim(head_dim, "head_dim"),
          checked_dim(v_head_dim == 0 ? head_dim : v_head_dim, "v_head_dim")};
}

void check_group(int q_heads, int kv_heads) {
  require(q_heads > 0 && q_heads <= kMaxHeads, "q_heads is ", q_heads, " but must be 1 to ",
          kMaxHeads);
  require(q_heads % kv_heads == 0, "q_heads ", q_heads, " is not a multiple of kv_heads ",
          kv_heads);
}

int64_t page_bytes(Format format, int page_size, int kv_heads, HeadShape head) {
  require(page_size > 0 && page_size <= kMaxPageSize && page_size % kBlockTokens == 0, "page_size ",
          page_size, " is not a multiple of 16 from 16 to ", kMaxPageSize);
  return int64_t{page_size / kBlockTokens} * kv_heads *
         block_layout(format, stored_shape(format, head)).bytes();
}

void bind_cache(thrud_cache* cache, void* data, int64_t page_stride) {
  thrud_cache bound = read_struct(cache, "cache");
  const Format format = checked_format(bound.format);
  const HeadShape head = checked_head(bound.kv_heads, bound.head_dim, bound.v_head_dim);
  const int64_t page = page_bytes(format, bound.page_size, bound.kv_heads, head);
  require(data != nullptr, "data is null");
  require(page_stride == 0 || page_stride >= page, "page_stride is ", page_stride,
          " bytes, but a page takes ", page);

  bound.k = data;
  bound.k_page_stride = bound.v_page_stride = page_stride == 0 ? page : page_stride;
  bound.k_head_stride = bound.v_head_stride = page / bound.kv_heads;
  if (!format_info(format).packed) {
    // For each head, a page's keys and then its values.
    const BlockLayout block = block_layout(format, head);
    bound.k_token_stride = block.key_bytes / kBlockTokens;
    bound.v_token_stride = block.value_bytes / kBlockTokens;
    bound.v = static_cast<uint8_t*>(data) + bound.page_size * bound.k_token_stride;
  }
  const uint32_t size = bound.struct_size;
  bound.struct_size = sizeof bound;
  checked_cache(&bound);
  bound.struct_size = size;
  std::memcpy(cache, &bound, std::min<size_t>(size, sizeof bound));
}

Cache checked_cache(const thrud_cache* cache) {
  const thrud_cache given = read_struct(cache, "cache");
  Cache checked{};
  checked.format = checked_format(given.format);
  checked.head = checked_head(given.kv_heads, given.head_dim, given.v_head_dim);
  checked.stored = stored_shape(checked.format, checked.head);
  const int64_t page = page_bytes(checked.format, given.page_size, given.kv_heads, checked.head);
  require(given.num_pages > 0, "cache.num_pages is ", given.num_pages, " but must be positive");
  checked.num_pages = given.num_pages;
  checked.page_size = given.page_size;
  checked.page_blocks = given.page_size / kBlockTokens;
  checked.kv_heads = given.kv_heads;

  const FormatInfo info = format_info(checked.format);
  const BlockLayout block = checked.block();
  if (info.packed) {
    checked.keys = checked_side(given, kKeyNames, given.k, given.k_page_stride, given.k_head_stride,
                                page / given.kv_heads);
    checked.keys.block_stride = block.bytes();
    checked.values = checked.keys;
    checked.values.data += block.values_at();
  } else {
    checked.keys =
        checked_plain_side(given, kKeyNames, given.k, given.k_page_stride, given.k_head_stride,
                           given.k_token_stride, block.key_bytes / kBlockTokens);
    checked.values =
        checked_plain_side(given, kValueNames, given.v, given.v_page_stride, given.v_head_stride,
                           given.v_token_stride, block.value_bytes / kBlockTokens);
  }

  require(checked.format == Format::kFp8 || (given.k_scale == nullptr && given.v_scale == nullptr),
          "k_scale and v_scale are for an fp8 cache, and this one is ", info.name);
  checked.keys.scales = checked_array(given.k_scale, false, "cache.k_scale");
  checked.values.scales = checked_array(given.v_scale, false, "cache.v_scale");
  checked.keys.scale_stride = given.k_scale_per_head != 0 ? 1 : 0;
  checked.values.scale_stride = given.v_scale_per_head != 0 ? 1 : 0;

  require(
      info.packed ||
          (given.key_offset == nullptr && given.key_gain == nullptr && given.value_gain == nullptr),
      "a calibration (key_offset, key_gain, value_gain) is for a packed cache, and this one is ",
      info.name);
  checked.key_offset = checked_array(given.key_offset, false, "cache.key_offset");
  checked.key_gain = checked_array(given.key_gain, false, "cache.key_gain");
  checked.value_gain = checked_array(given.value_gain, false, "cache.value_gain");
  return checked;
}

SlotProblem checked_slot_problem(const Cache& cache, const thrud_tensor* k, const thrud_tensor* v,
                                 const int64_t* slots) {
  const Tensor keys = checked_tensor(k, "k");
  const Tensor values = checked_tensor(v, "v");
  check_shape(keys, "k", keys.tokens, cache.kv_heads, cache.head.key_dim);
  check_shape(values, "v", keys.tokens, cache.kv_heads, cache.head.value_dim);
  return {cache, keys, values, checked_array(slots, keys.tokens > 0, "slots"), {}};
}

}  // namespace thrud::api
