/* Stands in for the NVIDIA driver under an exported launcher, and writes down what it is asked. */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char written[1 << 16];
static int length, capture_mode;
int mock_capability, mock_lacks_pools, mock_capturing;
uint64_t mock_scratch;

#define NOTE(...) (length += snprintf(written + length, sizeof written - length, __VA_ARGS__), 0)

const char *mock_take_notes(void) {
    written[length] = 0, length = 0;
    return written;
}

struct launch {
    unsigned grid[3], block[3], shared_bytes;
};

static int shared_limit(void) {
    switch (mock_capability) {
        case 70: return 96 << 10;
        case 75: return 64 << 10;
        case 80: case 87: return 163 << 10;
        case 90: case 100: return 227 << 10;
        default: return 99 << 10;
    }
}

/* What a call that may block gives while any stream is captured, unless the thread's mode is relaxed. */
static int refusal(void) { return capture_mode == 2 ? 0 : 900; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    return capture_mode = *mode, *mode = previous, 0;
}

int mock_capture_mode(void) { return capture_mode; }
int cuCtxGetId(void *context, unsigned long long *id) { return *id = 2 * mock_capability + mock_lacks_pools, 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuModuleLoadData(char **module, const char *image) { return *module = strdup(image), refusal(); }
int cuModuleUnload(void *module) { return free(module), refusal(); }
int cuModuleGetFunction(char **function, char *module, char *name) { return !(*function = strstr(module, name)); }
int cuFuncSetAttribute(void *function, int attribute, int bytes) { return bytes > shared_limit(); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, void *f, int threads, size_t bytes) { return *count = 1, 0; }
int cuOccupancyMaxActiveClusters(int *count, void *function, void *launch) { return *count = 66, 0; }
int cuMemFreeAsync(uint64_t address, void *stream) { return NOTE("free\n"); }
int cuStreamIsCapturing(void *stream, int *status) { return *status = mock_capturing, 0; }
int cuStreamSynchronize(void *stream) { return NOTE("wait\n"), refusal(); }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return *address = mock_scratch, NOTE("allocate\n"), refusal(); }
int cuMemFree_v2(uint64_t address) { return NOTE("free\n"), refusal(); }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
        case 16: return *value = 132, 0;
        case 75: return *value = mock_capability / 10, 0;
        case 76: return *value = mock_capability % 10, 0;
        case 97: return *value = shared_limit(), 0;
        case 115: return *value = !mock_lacks_pools, 0;
        default: return 1;
    }
}

int cuMemAllocAsync(uint64_t *address, size_t bytes, void *stream) {
    if (mock_lacks_pools) return 801;
    return *address = mock_scratch, NOTE("allocate %zu\n", bytes);
}

int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, void *address, uint64_t *sizes, uint64_t *strides,
                           uint32_t *extents, uint32_t *steps, int interleave, int swizzle, int l2, int fill) {
    return NOTE("map type %d sizes %" PRIu64 " %" PRIu64 " stride %" PRIu64 " row %u swizzle %d\n", type, sizes[0],
                sizes[1], strides[0], extents[0], swizzle);
}

int cuTensorMapEncodeIm2col(void *map, int type, uint32_t rank, void *address, uint64_t *sizes, uint64_t *strides,
                            int *lower, int *upper, uint32_t channels, uint32_t pixels, uint32_t *steps,
                            int interleave, int swizzle, int l2, int fill) {
    return NOTE("im2col map corners %d %d %d %d steps %u %u\n", lower[0], lower[1], upper[0], upper[1], steps[1],
                steps[2]);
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
