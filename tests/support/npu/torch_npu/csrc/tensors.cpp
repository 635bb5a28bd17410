/* The operators that make tensors and views, and launch no kernel. */
#include "npu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace npu
{

using at::IntArrayRef, at::Tensor, std::optional;

constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

static Tensor empty(IntArrayRef shape, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format)
{
    const c10::DeviceGuard guard(*device);
    return at::detail::empty_generic(shape, c10::GetAllocator(TYPE), KEYS,
                                     c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<at::Device> device, optional<bool>)
{
    const c10::DeviceGuard guard(*device);
    return at::detail::empty_strided_generic(shape, strides, c10::GetAllocator(TYPE), KEYS,
                                             c10::dtype_or_default(dtype));
}

static void fit_storage(const Tensor &tensor)
{
    const size_t bytes = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());

    if (tensor.numel() > 0 && bytes > tensor.storage().nbytes())
        resize(tensor.storage(), bytes);
}

static const Tensor &resize_(const Tensor &tensor, IntArrayRef shape,
                             optional<at::MemoryFormat> format)
{
    if (tensor.sizes() != shape)
        tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
    if (format)
        tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    fit_storage(tensor);
    return tensor;
}

static Tensor &set_view(Tensor &tensor, at::Storage storage, int64_t offset, IntArrayRef shape,
                        IntArrayRef strides)
{
    c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();

    TORCH_CHECK(storage.device() == tensor.device(), "the storage is on another device");
    impl->set_storage_keep_dtype(std::move(storage));
    impl->set_storage_offset(offset);
    strides.empty() ? impl->set_sizes_contiguous(shape)
                    : impl->set_sizes_and_strides(shape, strides);
    fit_storage(tensor);
    return tensor;
}

static Tensor &set_nothing(Tensor &tensor)
{
    return set_view(tensor, tensor.new_empty({0}).storage(), 0, {0}, {});
}

static void record_use(Tensor &tensor, c10::Stream stream)
{
    record_stream(tensor.storage().data_ptr(), stream);
}

// weft replaces this kernel and still calls it, which works only for one that is in C++.
static void attend(const c10::OperatorHandle &, torch::jit::Stack *stack)
{
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("npu::_scaled_dot_product_attention", "")
        .callBoxed(stack);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m)
{
    m.impl("scaled_dot_product_attention", torch::CppFunction::makeFromBoxedFunction<attend>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m)
{
    m.impl("scaled_dot_product_attention", torch::CppFunction::makeFromBoxedFunction<attend>());
    m.impl("empty.memory_format", empty);
    m.impl("empty_strided", empty_strided);
    m.impl("resize_", resize_);
    m.impl("set_", set_nothing);
    m.impl("set_.source_Storage_storage_offset", set_view);
    m.impl("record_stream", record_use);

    m.impl("set_.source_Storage",
           static_cast<Tensor &(*)(Tensor &, at::Storage)>(at::native::set_));
    m.impl("set_.source_Tensor", at::native::set_tensor_);
    m.impl("is_set_to", at::native::is_set_to);
    m.impl("as_strided", at::native::as_strided_tensorimpl);
    m.impl("view", at::native::view);
    m.impl("_reshape_alias", at::native::_reshape_alias);
    m.impl("unfold", at::native::unfold);
    m.impl("view_as_real", at::native::view_as_real);
    m.impl("view_as_complex", at::native::view_as_complex);
}

} // namespace npu
