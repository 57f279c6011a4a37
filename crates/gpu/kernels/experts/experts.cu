// Dispatch and combine for a mixture of experts. `src/experts` says how they work.
#define UNISONO_SHMEM_OUTLINE
#include "experts/combine.h"

namespace unisono::experts {

UNISONO_KERNEL(unisono_lay_out, Launch, kPrepareThreads) { lay_out(args); }
UNISONO_KERNEL(unisono_route, Launch, kPrepareThreads) { route(args); }
UNISONO_KERNEL(unisono_quantize, Launch, kPrepareThreads) { quantize(args.call); }
UNISONO_KERNEL(unisono_count, Launch, kThreads) { exchange<Count>(args); }
UNISONO_KERNEL(unisono_dispatch, Launch, kThreads) { exchange<Dispatch>(args); }
UNISONO_KERNEL(unisono_combine, Launch, kThreads) { exchange<Combine>(args); }

}  // namespace unisono::experts
