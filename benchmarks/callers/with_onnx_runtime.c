/* Calls ONNX Runtime through its C API. The arguments are the shared library and the graph.
 *
 * Its wheel has the library but no header. The API is a table of functions whose order is fixed
 * for each version, so the few that are needed are named here by their places in version 5.
 */
#include <dlfcn.h>

#include "entrant.h"

enum {
    GET_ERROR_MESSAGE = 2,
    CREATE_ENV = 3,
    CREATE_SESSION = 7,
    CREATE_SESSION_OPTIONS = 10,
    SET_GRAPH_OPTIMIZATION_LEVEL = 23,
    SET_INTRA_OP_NUM_THREADS = 24,
    CREATE_RUN_OPTIONS = 39,
    CREATE_TENSOR_WITH_DATA = 49,
    CREATE_CPU_MEMORY_INFO = 69,
    RUN_WITH_BINDING = 133,
    CREATE_IO_BINDING = 134,
    BIND_INPUT = 136,
    BIND_OUTPUT = 137,
};
enum { VERSION = 5, LOG_WARNINGS = 2, ALL_OPTIMIZATIONS = 99, FLOAT32 = 1 };
enum { ARENA_ALLOCATOR = 1, DEFAULT_MEMORY = 0 };

typedef void (*Function)(void);
typedef void *Handle;
typedef const char *Text;
typedef struct {
    const Function *(*get_api)(uint32_t version);
} Base;

static const Function *api;
static Handle session, run_options, binding;

/* A function gives null, or a status that holds its error. */
static void check(Handle status) {
    if (status) fail(((Text (*)(Handle))api[GET_ERROR_MESSAGE])(status));
}

#define ORT(place, types, ...) check(((Handle (*) types)api[place])(__VA_ARGS__))

static Handle tensor(const Array *array) {
    Handle memory, value;
    ORT(CREATE_CPU_MEMORY_INFO, (int, int, Handle *), ARENA_ALLOCATOR, DEFAULT_MEMORY, &memory);
    ORT(CREATE_TENSOR_WITH_DATA, (Handle, void *, size_t, const int64_t *, size_t, int, Handle *),
        memory, array->data, array->bytes, array->shape, array->rank, FLOAT32, &value);
    return value;
}

void prepare(const Array *input, const Array *output, char **arguments) {
    void *library = dlopen(arguments[0], RTLD_NOW);
    if (!library) fail(dlerror());
    const Base *(*get_base)(void) = (const Base *(*)(void))dlsym(library, "OrtGetApiBase");
    if (!get_base || !(api = get_base()->get_api(VERSION))) fail("The library lacks this API.");

    Handle environment, options;
    ORT(CREATE_ENV, (int, Text, Handle *), LOG_WARNINGS, "benchmark", &environment);
    ORT(CREATE_SESSION_OPTIONS, (Handle *), &options);
    ORT(SET_INTRA_OP_NUM_THREADS, (Handle, int), options, 1);
    ORT(SET_GRAPH_OPTIMIZATION_LEVEL, (Handle, int), options, ALL_OPTIMIZATIONS);
    ORT(CREATE_SESSION, (Handle, Text, Handle, Handle *),
        environment, arguments[1], options, &session);
    ORT(CREATE_RUN_OPTIONS, (Handle *), &run_options);
    ORT(CREATE_IO_BINDING, (Handle, Handle *), session, &binding);
    ORT(BIND_INPUT, (Handle, Text, Handle), binding, "input", tensor(input));
    ORT(BIND_OUTPUT, (Handle, Text, Handle), binding, "output", tensor(output));
}

/* With both arrays bound, a call looks up no name and allocates no output. */
void call(void) {
    ORT(RUN_WITH_BINDING, (Handle, Handle, Handle), session, run_options, binding);
}
