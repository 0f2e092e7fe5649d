/* Calls the library that `export.c` wrote. */
#include "entrant.h"
#include "model.h"

static float *input, *output;
static void *workspace;

void prepare(const Array *given, const Array *result, char **arguments) {
    (void)arguments;
    input = given->data;
    output = result->data;
    workspace = allocate(MODEL_WORKSPACE_BYTES);
}

void call(void) {
    if (model_run(input, output, workspace)) fail("model_run gave an error code.");
}
