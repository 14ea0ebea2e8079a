#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* From sm_90 on, 1 lets the next kernel on the stream start before this one has ended. That is safe only if
 * each kernel that uses programmatic dependent launch there touches nothing before its griddepcontrol.wait. */
#ifndef NINETOOTH_EARLY_RELEASE
#define NINETOOTH_EARLY_RELEASE 0
#endif

/* What is used of the driver, from CUDA 12.0 on, so that no toolkit is needed. */

struct cu_attribute {
    int id;
    union {
        int value;
        uint64_t room[8];
    } is;
};

struct cu_launch {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    struct cu_attribute *attributes;
    unsigned attribute_count;
};

struct cu_map {
    _Alignas(128) uint64_t opaque[16];
};

enum {
    CU_OUT_OF_MEMORY = 2,
    CU_CAPTURE_UNSUPPORTED = 900,
    CU_CAPTURE_RELAXED = 2,
    CU_DEPENDENT_LAUNCH = 6,
    CU_MAX_DYNAMIC_SHARED = 8,
    CU_LARGE_CLUSTERS_ALLOWED = 14,
    CU_MULTIPROCESSORS = 16,
    CU_MAJOR = 75,
    CU_MINOR = 76,
    CU_SHARED_LIMIT = 97,
    CU_MEMORY_POOLS = 115
};

int cuCtxGetId(void *context, unsigned long long *id);
int cuCtxGetDevice(int *device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuModuleLoadData(void **module, const void *image);
int cuModuleUnload(void *module);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuFuncSetAttribute(void *function, int attribute, int value);
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, void *function, int threads, size_t shared);
int cuOccupancyMaxActiveClusters(int *count, void *function, const struct cu_launch *launch);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuStreamIsCapturing(void *stream, int *status);
int cuStreamSynchronize(void *stream);
int cuMemAlloc_v2(uint64_t *address, size_t bytes);
int cuMemFree_v2(uint64_t address);
int cuMemAllocAsync(uint64_t *address, size_t bytes, void *stream);
int cuMemFreeAsync(uint64_t address, void *stream);
int cuTensorMapEncodeTiled(struct cu_map *map, int type, uint32_t rank, void *address,
                           const uint64_t *sizes, const uint64_t *strides, const uint32_t *extents,
                           const uint32_t *steps, int interleave, int swizzle, int promotion, int fill);
int cuTensorMapEncodeIm2col(struct cu_map *map, int type, uint32_t rank, void *address,
                            const uint64_t *sizes, const uint64_t *strides, const int *lower_corner,
                            const int *upper_corner, uint32_t channels, uint32_t pixels,
                            const uint32_t *steps, int interleave, int swizzle, int promotion, int fill);
int cuLaunchKernelEx(const struct cu_launch *launch, void *function, void **parameters, void **extra);

#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

/* Arithmetic on sizes. It stops at LARGE, which no variant accepts. */

#if defined(__GNUC__)
#define HELPER static inline __attribute__((unused))
#else
#define HELPER static inline
#endif

#define LARGE ((INT64_C(1) << 62) - 1)
#define LARGEST_SIZE (INT64_C(1) << 48)

HELPER int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
HELPER int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
HELPER int64_t absolute(int64_t a) { return greater(a, -a); }
HELPER int64_t plus(int64_t a, int64_t b) { return lesser(greater(a + b, -LARGE), LARGE); }

HELPER int64_t times(int64_t a, int64_t b) {
    double rough = (double)a * (double)b;
    return rough > 4e18 ? LARGE : rough < -4e18 ? -LARGE : a * b;
}

HELPER int64_t modulo(int64_t a, int64_t b) {
    int64_t rest = a % greater(b, 1);
    return rest < 0 ? rest + greater(b, 1) : rest;
}

HELPER int64_t quotient(int64_t a, int64_t b) { return (a - modulo(a, b)) / greater(b, 1); }
HELPER int64_t ceiling(int64_t a, int64_t b) { return a == LARGE ? a : -quotient(-a, b); }

/* The unknown of size == slope * unknown + rest, if there is one. */
HELPER int64_t solve(int64_t size, int64_t slope, int64_t rest) {
    return slope ? lesser(greater((size - rest) / slope, 0), LARGEST_SIZE) : 0;
}

/* A kernel divides by multiplying and shifting. */
HELPER uint64_t shift(int64_t divisor) {
    uint64_t bits = 0;
    while ((INT64_C(1) << bits) < divisor) bits++;
    return bits;
}

/* 2^(bits - 1 + shift) / divisor, rounded up. */
HELPER uint64_t multiplier(int64_t divisor, unsigned bits) {
    uint64_t by = (uint64_t)greater(divisor, 1), whole = 1 / by, rest = 1 % by;
    uint64_t power = bits - 1 + shift(divisor);
    if (power < 64) return ((UINT64_C(1) << power) + by - 1) / by;
    while (power--) {
        whole = 2 * whole + (2 * rest >= by);
        rest = 2 * rest - (2 * rest >= by ? by : 0);
    }
    return whole + (rest > 0);
}

/* A call's arguments. */

struct argument {
    uint64_t word;
    const int64_t *shape, *strides;
};

HELPER bool take_size(struct argument *argument, int64_t size) {
    argument->word = (uint64_t)size;
    return size >= 0 && size <= LARGEST_SIZE;
}

HELPER bool take_tensor(struct argument *argument, ninetooth_tensor tensor, int rank) {
    bool empty = false;
    if (tensor.rank != rank || (rank > 0 && !(tensor.shape && tensor.strides))) return false;
    for (int axis = 0; axis < rank; axis++) {
        if (!take_size(argument, tensor.shape[axis])) return false;
        if (!take_size(argument, tensor.strides[axis])) return false;
        empty |= tensor.shape[axis] == 0;
    }
    *argument = (struct argument){(uintptr_t)tensor.data, tensor.shape, tensor.strides};
    return empty || tensor.data;
}

/* The tables that describe the variants. */

/* A TMA tensor map. The pointer, rows, L2 promotion, sizes, strides and upper corner are places among the words. */
struct map {
    unsigned pointer, rank, data_type, swizzle, columns, rows, l2_promotion, sizes[5], strides[4];
    /* For im2col mode, along the width and the height. In tiled mode the steps are 0. */
    unsigned steps[2], upper_corner[2];
    int lower_corner[2];
};

struct stage {
    const char *entry;
    unsigned threads, shared_bytes, cluster, large_cluster, persistent, words, map_count;
    struct map maps[MAPS];
};

struct plan {
    uint64_t scratch;
    int64_t scratch_bytes, programs[STAGES];
    uint64_t words[STAGES][WORDS];
};

/* What a planner gives if every output is empty. */
enum { NOTHING = -100 };

struct variant {
    int capability;
    bool only_that_capability, dependent_launch, general;
    /* An earlier variant for the same calls, which is better wherever it fits. Or -1. */
    int larger;
    /* In pieces, since compilers limit the length of a string. NULL follows the last. */
    const char *const *ptx;
    unsigned stage_count;
    const struct stage *stages;
    /* With `nearby`, it refuses sizes above those that its config was chosen for. */
    int (*plan)(const struct argument *arguments, int nearby, struct plan *plan);
};

/* What has been loaded into each context. Nothing is removed, so readers need no lock. */

struct loaded {
    void *functions[STAGES];
    int64_t most_blocks[STAGES];
};

struct context {
    unsigned long long id;
    int processors, has_pools;
    /* Whether each variant's target runs there, and it is the largest of its siblings that fits. */
    bool usable[VARIANTS];
    _Atomic(struct loaded *) loaded[VARIANTS];
    struct context *next;
};

static _Atomic(struct context *) contexts;

static bool runs_on(const struct variant *variant, int capability) {
    return variant->only_that_capability ? variant->capability == capability
                                         : variant->capability <= capability;
}

static bool fits(const struct variant *variant, int shared_limit) {
    for (unsigned index = 0; index < variant->stage_count; index++) {
        if (variant->stages[index].shared_bytes > (unsigned)shared_limit) return false;
    }
    return true;
}

static bool same_target(const struct variant *a, const struct variant *b) {
    return a->capability == b->capability && a->only_that_capability == b->only_that_capability;
}

static int find_context(const struct variant *variants, struct context **found) {
    unsigned long long id;
    int device, major, minor, processors, shared_limit, has_pools;
    TRY(cuCtxGetId(NULL, &id));
    for (*found = atomic_load(&contexts); *found; *found = (*found)->next) {
        if ((*found)->id == id) return 0;
    }
    TRY(cuCtxGetDevice(&device));
    TRY(cuDeviceGetAttribute(&major, CU_MAJOR, device));
    TRY(cuDeviceGetAttribute(&minor, CU_MINOR, device));
    TRY(cuDeviceGetAttribute(&processors, CU_MULTIPROCESSORS, device));
    TRY(cuDeviceGetAttribute(&shared_limit, CU_SHARED_LIMIT, device));
    TRY(cuDeviceGetAttribute(&has_pools, CU_MEMORY_POOLS, device));
    struct context *made = *found = calloc(1, sizeof *made);
    if (!made) return CU_OUT_OF_MEMORY;
    made->id = id, made->processors = processors, made->has_pools = has_pools;
    for (int index = 0; index < VARIANTS; index++) {
        const struct variant *variant = &variants[index];
        made->usable[index] = runs_on(variant, 10 * major + minor) && fits(variant, shared_limit) &&
                              !(variant->larger >= 0 && made->usable[variant->larger]);
    }
    while (!atomic_compare_exchange_weak(&contexts, &made->next, made)) {}
    return 0;
}

static struct cu_launch geometry(const struct stage *stage, unsigned blocks) {
    return (struct cu_launch){{blocks, 1, 1}, {stage->threads, 1, 1}, stage->shared_bytes, NULL, NULL, 0};
}

static int find_functions(const struct variant *variant, void *module, int processors, struct loaded *loaded) {
    for (unsigned index = 0; index < variant->stage_count; index++) {
        const struct stage *stage = &variant->stages[index];
        void **function = &loaded->functions[index];
        int count = 0;
        TRY(cuModuleGetFunction(function, module, stage->entry));
        TRY(cuFuncSetAttribute(*function, CU_MAX_DYNAMIC_SHARED, (int)stage->shared_bytes));
        if (stage->large_cluster) TRY(cuFuncSetAttribute(*function, CU_LARGE_CLUSTERS_ALLOWED, 1));
        loaded->most_blocks[index] = LARGE;
        if (stage->persistent && stage->cluster > 1) {
            struct cu_launch launch = geometry(stage, stage->cluster);
            TRY(cuOccupancyMaxActiveClusters(&count, *function, &launch));
            loaded->most_blocks[index] = (int64_t)count * stage->cluster;
        } else if (stage->persistent) {
            TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, *function, (int)stage->threads,
                                                            stage->shared_bytes));
            loaded->most_blocks[index] = (int64_t)count * processors;
        }
    }
    return 0;
}

static int load_module(const char *const *pieces, void **module) {
    size_t length = 0;
    for (const char *const *piece = pieces; *piece; piece++) length += strlen(*piece);
    char *text = malloc(length + 1), *end = text;
    if (!text) return CU_OUT_OF_MEMORY;
    for (; *pieces; end += strlen(*pieces++)) memcpy(end, *pieces, strlen(*pieces));
    *end = 0;
    int status = cuModuleLoadData(module, text);
    free(text);
    return status;
}

/* Threads that race here each load the module, and all but one drop theirs. */
static int load(const struct variant *variant, int processors, _Atomic(struct loaded *) *place) {
    struct loaded *loaded, *none = NULL;
    void *module;
    if (atomic_load(place)) return 0;
    TRY(load_module(variant->ptx, &module));
    loaded = malloc(sizeof *loaded);
    int status = loaded ? find_functions(variant, module, processors, loaded) : CU_OUT_OF_MEMORY;
    if (status || !atomic_compare_exchange_strong(place, &none, loaded)) {
        cuModuleUnload(module);
        free(loaded);
    }
    return status;
}

static int encode(const struct map *map, const uint64_t *words, struct cu_map *encoded) {
    uint64_t sizes[5] = {0}, strides[4] = {0};
    const uint32_t steps[5] = {1, 1, 1, 1, 1};
    const uint32_t extents[5] = {map->columns, (uint32_t)words[map->rows], 1, 1, 1};
    for (unsigned axis = 0; axis < map->rank; axis++) sizes[axis] = words[map->sizes[axis]];
    for (unsigned axis = 0; axis + 1 < map->rank; axis++) strides[axis] = words[map->strides[axis]];
    const uint64_t address = words[map->pointer];
    const int promotion = (int)words[map->l2_promotion];
    if (map->steps[0]) {
        const int upper_corner[2] = {(int)words[map->upper_corner[0]], (int)words[map->upper_corner[1]]};
        const uint32_t pixel_steps[4] = {1, map->steps[0], map->steps[1], 1};
        return cuTensorMapEncodeIm2col(encoded, (int)map->data_type, map->rank, (void *)(uintptr_t)address,
                                       sizes, strides, map->lower_corner, upper_corner, extents[0], extents[1],
                                       pixel_steps, 0, (int)map->swizzle, promotion, 0);
    }
    return cuTensorMapEncodeTiled(encoded, (int)map->data_type, map->rank, (void *)(uintptr_t)address,
                                  sizes, strides, extents, steps, 0, (int)map->swizzle, promotion, 0);
}

static int launch(const struct variant *variant, const struct loaded *loaded, struct plan *plan, void *stream) {
    for (unsigned index = 0; index < variant->stage_count; index++) {
        const struct stage *stage = &variant->stages[index];
        struct cu_attribute dependent = {CU_DEPENDENT_LAUNCH, {1}};
        struct cu_launch how = geometry(stage, (unsigned)lesser(plan->programs[index], loaded->most_blocks[index]));
        struct cu_map maps[MAPS];
        void *parameters[WORDS + MAPS];
        if (plan->programs[index] == 0) continue;
        for (unsigned word = 0; word < stage->words; word++) parameters[word] = &plan->words[index][word];
        for (unsigned map = 0; map < stage->map_count; map++) {
            TRY(encode(&stage->maps[map], plan->words[index], &maps[map]));
            parameters[stage->words + map] = &maps[map];
        }
        how.stream = stream, how.attributes = &dependent, how.attribute_count = variant->dependent_launch;
        TRY(cuLaunchKernelEx(&how, loaded->functions[index], parameters, NULL));
    }
    return 0;
}

/* Among the variants of one target: the first whose sizes cover the call's, else the last that is right for
 * it, else a general one. */
static int choose_among(const struct variant *variants, int first, int end, const struct context *context,
                        const struct argument *arguments, struct plan *plan, int *chosen) {
    for (int pass = 0; pass < 3; pass++) {
        for (int step = 0; step < end - first; step++) {
            *chosen = pass == 1 ? end - 1 - step : first + step;
            if (!context->usable[*chosen] || variants[*chosen].general != (pass == 2)) continue;
            int status = variants[*chosen].plan(arguments, pass == 0, plan);
            if (status != NINETOOTH_NO_VARIANT) return status;
        }
    }
    return NINETOOTH_NO_VARIANT;
}

/* From the newest target that has a variant for the call. */
static int choose(const struct variant *variants, const struct context *context,
                  const struct argument *arguments, struct plan *plan, int *chosen) {
    bool any_usable = false;
    for (int first = 0, end = 0; first < VARIANTS; first = end) {
        while (end < VARIANTS && same_target(&variants[first], &variants[end])) any_usable |= context->usable[end++];
        int status = choose_among(variants, first, end, context, arguments, plan, chosen);
        if (status != NINETOOTH_NO_VARIANT) return status;
    }
    return any_usable ? NINETOOTH_NO_VARIANT : NINETOOTH_NO_TARGET;
}

/* Without memory pools, freeing has to wait for the stream, which a capture forbids. */
static int allocate_scratch(const struct context *context, struct plan *plan, void *stream) {
    int capturing;
    if (context->has_pools) return cuMemAllocAsync(&plan->scratch, (size_t)plan->scratch_bytes, stream);
    TRY(cuStreamIsCapturing(stream, &capturing));
    return capturing ? CU_CAPTURE_UNSUPPORTED : cuMemAlloc_v2(&plan->scratch, (size_t)plan->scratch_bytes);
}

static int free_scratch(const struct context *context, uint64_t scratch, void *stream) {
    if (context->has_pools) return cuMemFreeAsync(scratch, stream);
    int waited = cuStreamSynchronize(stream), freed = cuMemFree_v2(scratch);
    return waited ? waited : freed;
}

static int choose_and_launch(const struct variant *variants, const struct argument *arguments, void *stream) {
    struct context *context;
    struct plan plan;
    int chosen = 0;
    plan.scratch = 0;
    TRY(find_context(variants, &context));
    int status = choose(variants, context, arguments, &plan, &chosen);
    if (status) return status == NOTHING ? NINETOOTH_OK : status;
    TRY(load(&variants[chosen], context->processors, &context->loaded[chosen]));
    if (plan.scratch_bytes > 0) {
        TRY(allocate_scratch(context, &plan, stream));
        variants[chosen].plan(arguments, 0, &plan);
    }
    status = launch(&variants[chosen], atomic_load(&context->loaded[chosen]), &plan, stream);
    int freed = plan.scratch ? free_scratch(context, plan.scratch, stream) : 0;
    return status ? status : freed;
}

/* In any mode but the relaxed one, loading and allocating could spoil a stream capture, on any thread. */
static int run(const struct variant *variants, const struct argument *arguments, void *stream) {
    int mode = CU_CAPTURE_RELAXED;
    TRY(cuThreadExchangeStreamCaptureMode(&mode));
    int status = choose_and_launch(variants, arguments, stream);
    cuThreadExchangeStreamCaptureMode(&mode);
    return status;
}
