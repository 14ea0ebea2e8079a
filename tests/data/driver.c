/* Stands in for the NVIDIA driver under an exported launcher, and writes down what it is asked. */

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static char written[1 << 16];
static int length;
int mock_capability;
uint64_t mock_scratch;

#define NOTE(...) (length += snprintf(written + length, sizeof written - length, __VA_ARGS__), 0)

const char *mock_take_notes(void) {
    written[length] = 0, length = 0;
    return written;
}

struct launch {
    unsigned grid[3], block[3], shared_bytes;
};

int cuCtxGetId(void *context, unsigned long long *id) { return *id = mock_capability, 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuModuleLoadData(const void **module, const void *image) { return *module = image, 0; }
int cuModuleUnload(void *module) { return 0; }
int cuModuleGetFunction(char **function, char *module, char *name) { return !(*function = strstr(module, name)); }
int cuFuncSetAttribute(void *function, int attribute, int value) { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, void *f, int threads, size_t bytes) { return *count = 1, 0; }
int cuOccupancyMaxActiveClusters(int *count, void *function, void *launch) { return *count = 66, 0; }
int cuMemFreeAsync(uint64_t address, void *stream) { return NOTE("free\n"); }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return *value = attribute == 75 ? mock_capability / 10 : attribute == 76 ? mock_capability % 10 : 132, 0;
}

int cuMemAllocAsync(uint64_t *address, size_t bytes, void *stream) {
    return *address = mock_scratch, NOTE("allocate %zu\n", bytes);
}

int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, void *address, uint64_t *sizes, uint64_t *strides,
                           uint32_t *extents, uint32_t *steps, int interleave, int swizzle, int l2, int fill) {
    return NOTE("map type %d sizes %" PRIu64 " %" PRIu64 " stride %" PRIu64 " row %u swizzle %d\n", type, sizes[0],
                sizes[1], strides[0], extents[0], swizzle);
}

/* A function is the place of its name in the PTX, where its parameters follow. */
int cuLaunchKernelEx(struct launch *launch, char *function, uint64_t **parameters, void **extra) {
    char *end = strchr(function, ')');
    NOTE("launch %.*s %u", (int)strcspn(function, "("), function, launch->grid[0]);
    for (char *next = function; (next = strstr(next + 1, ".param .b")) && next < end;) {
        NOTE(" %" PRIu64, **parameters++);
    }
    return NOTE("\n");
}
