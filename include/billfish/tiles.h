/* The tiles of the GPU kernels. A planner chooses one for each call. To time another, give its name as the
 * call's `backend`, or as a layer's `options.backend`. Names may change between versions.
 */
#ifndef BILLFISH_TILES_H
#define BILLFISH_TILES_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <billfish/billfish.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A name such as "sm80/64x16", numbered from 0, or NULL after the last. `operation` is one of
 * billfish_operation_name's, or "layers"; any other has no tiles. Not every tile suits every GPU or call. */
BILLFISH_API const char* billfish_tile_name(const char* operation, int32_t index);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
