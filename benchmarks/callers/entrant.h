/* What timer.c needs of an entrant, whose model takes one float32 array and gives one. */
#include <stddef.h>
#include <stdint.h>

typedef struct {
    float *data;
    size_t bytes;
    size_t rank;
    int64_t shape[8];
} Array;

/* Both stop the program if they fail. The arguments are those left over after the timer's. */
void prepare(const Array *input, const Array *output, char **arguments);
void call(void);

void fail(const char *message);
void *allocate(size_t bytes);
