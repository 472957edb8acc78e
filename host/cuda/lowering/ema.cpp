#include "abi/optimizer.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {

void lower_ema_update(const EmaUpdate& op, Lowering& builder) {
  builder.add_kernel("optimizer/ema_update.cu", DType::f32, {{"ELEMENT_COUNT", op.ema.size()}},
                     EmaUpdateArgs{.weights = builder.get_pointer(op.weights),
                                   .ema = builder.get_pointer(op.ema),
                                   .ema_update_rate = builder.get_pointer(op.ema_update_rate)});
}

}  // namespace kiln::cuda
