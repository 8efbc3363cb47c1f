// The primitives that read and write by an index.
#pragma once

#include "../segment/products.h"

namespace torchmask {

// The `dims` dims of a tensor, from `dim`, that an index runs over. With `along`, the index has
// that many dims itself, and is aligned as in torch.gather: its values are coordinates on its dim
// `along`.
struct Span {
  int64_t dim, dims = 1;
  OptionalDim along;
};

// The rows of a tensor that an int32 or int64 index names. If it has a sort, the index is ids.
struct Address {
  Tensor index;
  int64_t mode;
  Span span;
  Tensor sort = {};
};

// The function that an error names, and its `check` argument.
struct Caller {
  std::string_view op;
  bool check = false;
};

// The index takes the place of the dims that it runs over.
Tensor gather(const Tensor& input, const Address& at, Caller caller, const Scalar& fill = 0);
// Its kernel, for tensors that have passed the dispatcher.
Tensor gather_real(const Tensor& input, const Address& at, Caller caller, const Scalar& fill = 0);

struct Scattering : Combination {
  bool deterministic = false;  // Only a plain sum may otherwise take atomics.
};

// Reduces the slices of `input` into the rows of `base`, or of zeros of this shape. With a plain
// sum, it is the adjoint of `gather`.
Tensor scatter(const Tensor& input, const Address& at, Shape shape, const Tensor& base,
               Scattering how, Caller caller);

// Ids for a vector of indices, with kNoRow for each id that a later one repeats.
extern const Operator<Tensor(const Tensor& index, SymInt length, int64_t mode, ScalarType dtype,
                             bool check, std::string_view op)>
    last_ids;

// A gather of rows with embedding's gradient. `padding` is a row or kNoRow.
extern const Operator<Tensor(const Tensor& weight, const Tensor& index, int64_t mode, bool check,
                             int64_t padding, bool scale_grad_by_freq, bool sparse)>
    embed;

// `base`, with slice j of `values` at row ids[j] along `dim`. No two ids name one row.
extern const Operator<Tensor(const Tensor& base, int64_t dim, const Tensor& ids,
                             const Tensor& values)>
    put_rows;

// These two are for a target that prepare_to_write has accepted. A scatter then has derivatives
// only if it is a plain sum.
void scatter_in_place(const Tensor& target, const Tensor& input, const Address& at, Scattering how,
                      Caller caller);
void put_rows_in_place(const Tensor& target, int64_t dim, const Tensor& ids, const Tensor& values);

}  // namespace torchmask
