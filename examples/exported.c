/* Calls an exported kernel with nothing but the NVIDIA driver. docs/export.md has the commands. */

#include <stdio.h>
#include <stdlib.h>

#include "silu_and_mul.h"

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemcpyHtoD_v2(void *address, const void *host, size_t bytes);
int cuMemcpyDtoH_v2(void *host, void *address, size_t bytes);

static void check(int status, const char *doing) {
    if (status != 0) {
        fprintf(stderr, "status %d while %s\n", status, doing);
        exit(1);
    }
}

int main(void) {
    /* In bf16: the gates 0 and 20, and then 7 and 0.5. */
    uint16_t x[4] = {0x0000, 0x41a0, 0x40e0, 0x3f00}, out[2];
    ninetooth_tensor input = {NULL, 2, (int64_t[]){1, 4}, (int64_t[]){4, 1}};
    ninetooth_tensor output = {NULL, 2, (int64_t[]){1, 2}, (int64_t[]){2, 1}};
    void *context;
    check(cuInit(0), "starting the driver");
    check(cuDevicePrimaryCtxRetain(&context, 0), "opening the GPU");
    check(cuCtxSetCurrent(context), "entering its context");
    check(cuMemAlloc_v2(&input.data, sizeof x), "allocating");
    check(cuMemAlloc_v2(&output.data, sizeof out), "allocating");
    check(cuMemcpyHtoD_v2(input.data, x, sizeof x), "copying");
    check(nt_silu_and_mul(NULL, input, output), "launching");
    check(cuMemcpyDtoH_v2(out, output.data, sizeof out), "copying back");
    bool right = out[0] == 0x0000 && out[1] == 0x4120;
    puts(right ? "0 and 10: right" : "wrong");
    return !right;
}
