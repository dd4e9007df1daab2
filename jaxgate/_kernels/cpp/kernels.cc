// The entry points. One translation unit, because parsing XLA's header is much of the build.
#include "attention.h"
#include "conv.h"
#include "norm.h"
#include "pooled.h"

#define KERNEL(name, signature) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxgate_##name, name, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>() signature)
#define IN .Arg<Input>()
#define OUT .Ret<Input>()
#define BORDER .Attr<int64_t>("border")
#define WINDOW .Attr<int64_t>("stride").Attr<int64_t>("top").Attr<int64_t>("left")

KERNEL(conv, IN IN OUT WINDOW);
KERNEL(conv_input_gradient, IN IN OUT WINDOW);
KERNEL(conv_kernel_gradient, IN IN OUT WINDOW);
KERNEL(pooled_conv, IN IN OUT OUT BORDER);
KERNEL(pooled_conv_kernel_gradient, IN IN IN OUT BORDER);
KERNEL(unpool, IN IN OUT);
KERNEL(moments, IN OUT OUT OUT);
KERNEL(affine_gradients, IN IN IN OUT OUT);
KERNEL(attention, IN IN IN OUT OUT);
KERNEL(attention_gradients, IN IN IN IN IN IN OUT OUT OUT);

// Its result is declared to be its argument's own memory, so there is nothing to do.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxgate_identity, +[](ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); },
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
