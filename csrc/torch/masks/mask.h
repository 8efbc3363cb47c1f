#pragma once

#include "primitives.h"

namespace torchmask {

// A mask as the user gave it: bytes, or the buffer of a PackedMask with its shape.
class Mask {
 public:
  // Checks that it can serve data on `device`.
  Mask(const char* op, const Tensor& tensor, OptionalShape packed_shape, c10::Device device);

  Shape shape() const { return shape_; }

  // Checks that the mask covers dims of `input` from `dim`, and returns the first of them.
  int64_t place_on(const char* op, const Tensor& input, int64_t dim) const;

  // Appends dims of size 1.
  void extend(int64_t dims);

  // Shrinks to 1 each dim along which a tensor of bytes is expanded.
  void collapse();

  // Drops the trailing dims along which the mask, broadcast to `shape`, does not vary. Returns the
  // dims of `shape` that are left.
  Shape strip_rows(Shape shape);

  // Whether it is a PackedMask that `shape` does not broadcast, so that its count still holds.
  bool is_packed_as(Shape shape) const;

  // Packed, on the data's device. A CPU mask is packed first, for an upload an eighth the size.
  Tensor packed(Shape shape) const;

  // The bytes as they are, if they are on the data's device. Otherwise packed.
  Tensor on_device() const;

 private:
  Tensor tensor_;
  ShapeVector shape_;
  c10::Device device_;
};

}  // namespace torchmask
