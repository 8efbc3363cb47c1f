#include "tiles.h"

#include "pairs.h"
#include "terms.h"

namespace torchmask {

Tiles::Tiles(const Tensor& table, const Span& span, const Tensor& members, Reduction reduction,
             bool includes_base, bool in_place)
    : span_(span), members_(members) {
  // kLeastWidth elements of 16 bits fill a 32-byte memory sector. A warp takes about kUsualTerms
  // terms, and up to kMostTerms only if there are kManyTiles to keep the rest of the GPU busy.
  constexpr int64_t kLeastWidth = 16, kUsualTerms = 4096, kMostTerms = 1 << 20, kManyTiles = 2048;
  const Axis axis(table.sizes(), span.dim + span.along.value_or(0), span.along ? 1 : span.dims);
  const int64_t count = members.numel() / (axis.outer * axis.inner);
  job_.reduction = reduction;
  job_.includes_base = includes_base;
  job_.in_place = in_place;
  job_.tiles = 0;
  const int64_t columns = job_.kWords / (1 + job_.keeps_counts()) / axis.length;
  const ScalarType dtype = table.scalar_type();
  if ((dtype != at::kFloat && dtype != at::kHalf && dtype != at::kBFloat16) || count == 0 ||
      columns < lesser(axis.inner, kLeastWidth)) {
    return;
  }
  const int64_t wanted = lesser(columns, greater(2 * kLeastWidth, kUsualTerms / count));
  const int64_t width = axis.inner <= wanted ? axis.inner : wanted / kLeastWidth * kLeastWidth;
  const int64_t height =
      width < axis.inner ? 1 : greater<int64_t>(1, lesser(columns, kUsualTerms / count) / width);
  const int64_t tiles = ceil_div(axis.outer, height) * ceil_div(axis.inner, width);
  if (count * width > (tiles < kManyTiles ? kUsualTerms : kMostTerms)) return;
  job_.type = number_of(dtype);
  job_.outer = axis.outer, job_.count = count, job_.inner = axis.inner, job_.length = axis.length;
  job_.height = height, job_.width = width, job_.tiles = tiles;
}

void Tiles::fold(const Backend& backend, const Indices& indices, const Tensor& base,
                 const Tensor& output) const {
  job::FoldTiles job = job_;
  job.pairs = pairs_of(output, span_, indices, members_, /*in_table_order=*/false);
  job.base = !base.defined() ? nullptr
                             : (base.is_contiguous() ? base : output.copy_(base)).const_data_ptr();
  backend.gpu()->run(job::AnyGpuJob(&job));
}

}  // namespace torchmask
