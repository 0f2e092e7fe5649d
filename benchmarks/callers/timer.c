/* A C entrant's process, which answers `entrants.Child` as worker.py does.
 *
 *     timer INPUT-FILE INPUT-SHAPE OUTPUT-SHAPE ARGUMENTS...
 *
 * A shape is written as 1,28,28.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "entrant.h"

/* One call can be nearly as short as a reading of the clock, so a step is a burst of calls. */
#define BURST_SECONDS 1e-3
#define CACHE_LINE 64
#define TIME_STEPS "[\"time_steps\", {\"steps\": %zu, \"seconds\": %lf"
#define OUTPUT_BYTES "[\"output_bytes\", {}]\n"

void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

void *allocate(size_t bytes) {
    size_t padded = (bytes / CACHE_LINE + 1) * CACHE_LINE;
    void *memory = aligned_alloc(CACHE_LINE, padded);
    if (!memory) fail("Out of memory.");
    return memset(memory, 0, padded);
}

static Array zeros(char *shape) {
    Array array = {.bytes = sizeof(float)};
    for (char *size = strtok(shape, ","); size; size = strtok(NULL, ","))
        array.bytes *= array.shape[array.rank++] = atoll(size);
    array.data = allocate(array.bytes);
    return array;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double burst(long calls) {
    double start = now();
    for (long i = 0; i < calls; i++) call();
    return now() - start;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* The seconds for a call, in the median of at least this many steps that last this long. */
static double median_call(size_t steps, double seconds) {
    long calls = 1;
    while (burst(calls) < BURST_SECONDS) calls *= 2;
    double *times = NULL, deadline = now() + seconds;
    size_t count = 0;
    while (count < steps || now() < deadline) {
        if (!(times = realloc(times, (count + 1) * sizeof *times))) fail("Out of memory.");
        times[count++] = burst(calls) / calls;
    }
    qsort(times, count, sizeof *times, ascending);
    double median = times[count / 2];
    free(times);
    return median;
}

static void print_bytes(const Array *array) {
    for (size_t i = 0; i < array->bytes; i++)
        printf("%c%d", i ? ',' : '[', ((const unsigned char *)array->data)[i]);
    puts("]");
}

int main(int count, char **arguments) {
    if (count < 4) fail("Usage: timer INPUT-FILE INPUT-SHAPE OUTPUT-SHAPE ARGUMENTS...");
    Array input = zeros(arguments[2]), output = zeros(arguments[3]);
    FILE *file = fopen(arguments[1], "rb");
    if (!file || fread(input.data, input.bytes, 1, file) != 1) fail("Can't read the input.");
    fclose(file);
    prepare(&input, &output, arguments + 4);

    for (char line[256]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        size_t steps;
        double seconds;
        if (sscanf(line, TIME_STEPS, &steps, &seconds) == 2) {
            printf("{\"median\": %g}\n", median_call(steps, seconds));
        } else if (strcmp(line, OUTPUT_BYTES) == 0) {
            memset(output.data, 0, output.bytes);
            call();
            print_bytes(&output);
        } else {
            fail("Unknown request.");
        }
    }
    return 0;
}
