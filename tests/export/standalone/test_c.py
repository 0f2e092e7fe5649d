"""The library and its header, as a C or C++ program meets them."""

import re
import struct

import pytest
from support import standalone
from support.programs import require
from support.standalone import Failed, InC, compiled, run

import singe
from singe import export, nn
from singe.core.errors import ArgumentError

X = [[1.0, 2, 3]]


def test_two_models_link_into_one_cpp_program(tmp_path):
    export.c(lambda x: x.exp() * singe.tensor([1.0, 2, 3]), tmp_path, singe.tensor(X), name="one")
    export.c(lambda x: x.exp() * singe.tensor([4.0, 5, 6]), tmp_path, singe.tensor(X), name="Two")
    source = """
        #include <stdio.h>
        #include "one.h"
        #include "Two.h"
        #include "one.h"
        int main(void) {
            static char a[ONE_WORKSPACE_BYTES], b[TWO_WORKSPACE_BYTES];
            float x[ONE_IN_X_SIZE] = {0}, y[ONE_OUTPUT_SIZE], z[TWO_OUTPUT_SIZE];
            if (one_run(x, y, a) || Two_run(x, z, b)) return 2;
            printf("%g %g", y[2], z[2]);
        }
    """
    libraries = "libone.a", "libTwo.a"
    assert run(*compiled(tmp_path, source, *libraries), cwd=tmp_path) == b"3 6"
    if not standalone.toolchain()[1]:
        (tmp_path / "main.cpp").write_text(source)
        run(require("c++"), *standalone.STRICT, "main.cpp", *libraries, "-o", "cpp", cwd=tmp_path)
        assert run("./cpp", cwd=tmp_path) == b"3 6"
        # As a plug-in is built.
        run("cc", "-shared", "-fPIC", "-Wl,--fatal-warnings", "main.c", *libraries, cwd=tmp_path)


@pytest.mark.parametrize("target", ["x86-64-linux", "avx2-linux", "avx512-linux", "aarch64-linux"])
def test_the_library_has_one_symbol_and_needs_only_memory_functions(tmp_path, target):
    def functions(x, n):
        return (
            x.sin().round() ** x % 3,
            singe.sort(x.astype(singe.float16)),
            n // (n + 1),
            x.erf() @ x.mT,
        )

    export.c(
        functions,
        tmp_path,
        singe.ones((9, 70), dtype=singe.float64),
        singe.arange(9),
        target=target,
    )
    listing = run(require("nm"), "-g", "libmodel.a", cwd=tmp_path).decode()
    assert re.findall(r" [A-TV-Z] (\w+)", listing) == ["model_run"]
    assert set(re.findall(r" U (\w+)", listing)) <= {"memcpy", "memmove", "memset"}


def test_threads_run_at_once_and_keep_their_rounding_mode(tmp_path):
    export.c(nn.GRU(3, 40), tmp_path, singe.zeros((1, 50, 3)))
    source = """
        #include <fenv.h>
        #include <pthread.h>
        #include <stdio.h>
        #include <string.h>
        #include "model.h"
        typedef struct {
            float x[MODEL_INPUT_SIZE], y[MODEL_OUTPUT_0_SIZE], h[MODEL_OUTPUT_1_SIZE];
            float wanted[MODEL_OUTPUT_0_SIZE];
            char workspace[MODEL_WORKSPACE_BYTES];
            int wrong;
        } Job;
        static void *work(void *argument) {
            Job *job = argument;
            volatile float tiny = 1e-40f, one = 1;
            fesetround(FE_UPWARD);
            for (int n = 0; n < 100; n++) {
                job->wrong += model_run(job->x, job->y, job->h, job->workspace) != 0;
                job->wrong += memcmp(job->y, job->wanted, sizeof job->y) != 0;
            }
            job->wrong += !(one + tiny > 1);
            return 0;
        }
        int main(void) {
            static Job jobs[4];
            pthread_t threads[4];
            for (int n = 0; n < 4; n++) {
                jobs[n].x[0] = n;
                model_run(jobs[n].x, jobs[n].wanted, jobs[n].h, jobs[n].workspace);
            }
            for (int n = 0; n < 4; n++) pthread_create(threads + n, 0, work, jobs + n);
            for (int n = 0; n < 4; n++) pthread_join(threads[n], 0), printf("%d", jobs[n].wrong);
        }
    """
    assert run(*compiled(tmp_path, source, "libmodel.a", "-pthread"), cwd=tmp_path) == b"0000"


def test_null_and_overlapping_arrays_are_refused(tmp_path):
    export.c(lambda a, b: (a + b, a - b), tmp_path, singe.tensor(X), singe.tensor(X))
    source = """
        #include <stdio.h>
        #include "model.h"
        #define TRY(...) putchar(".P"[model_run(__VA_ARGS__) == MODEL_ERROR_POINTER])
        int main(void) {
            static float m[9 + MODEL_WORKSPACE_BYTES];
            TRY(m, m, m + 3, m + 6, m + 9);
            TRY(0, m, m + 3, m + 6, m + 9), TRY(m, m, m + 3, 0, m + 9), TRY(m, m, m + 3, m + 6, 0);
            TRY(m, m + 1, m + 3, m + 6, m + 9), TRY(m + 8, m, m + 3, m + 6, m + 20);
            TRY(m, m, m + 3, m + 5, m + 9), TRY(m, m, m + 3, m + 6, m + 8);
            TRY(m, m + 12, m + 3, m + 6, m + 9);
        }
    """
    assert run(*compiled(tmp_path, source), cwd=tmp_path) == b"." + b"P" * 8


def test_a_cpu_without_the_instructions_gets_a_code(tmp_path):
    """The CPU that valgrind presents has no AVX-512."""
    x = singe.ones((4, 64))
    program = InC(nn.Linear(64, 64), tmp_path, x, target="avx512", valgrind=True)
    with pytest.raises(Failed, match="-1 This CPU lacks instructions of the target avx512"):
        program.bytes_for(x)


def test_any_names_of_inputs_and_outputs_give_a_header_that_compiles(tmp_path):
    def model(signed, workspace, values):
        keys = ["*/ int x; /*", "X", "x", "é", "", "input", "a\n#error"]
        return {key: signed + workspace + values["??/\n"] * n for n, key in enumerate(keys)}

    inputs = (
        singe.tensor(1.0),
        singe.tensor(2.0),
        {"??/\n": singe.tensor(4.0), "?": singe.tensor(X)},
    )
    InC(model, tmp_path, *inputs).assert_matches(model, *inputs)


@pytest.mark.parametrize(
    ("target", "start"),
    [
        ("aarch64-linux", b"\x7fELF\2\1\1" + bytes(9) + struct.pack("<HH", 1, 183)),
        ("AVX2-linux", b"\x7fELF\2\1\1" + bytes(9) + struct.pack("<HH", 1, 62)),
        ("arm64-macos", struct.pack("<II", 0xFEEDFACF, 0x0100000C)),
        ("avx2-windows", struct.pack("<H", 0x8664)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_index_leads_to_an_object_file_for_the_target(tmp_path, target, start):
    export.c(nn.Linear(3, 2), tmp_path, singe.tensor(X), target=target)
    library = (tmp_path / "libmodel.a").read_bytes()
    layout, place, header = ("<I", 88, 72) if "macos" in target else (">I", 72, 60)
    (member,) = struct.unpack_from(layout, library, place)
    assert library[member + header :].startswith(start)


def test_a_library_for_windows_needs_no_symbol_that_only_msvc_has(tmp_path):
    export.c(singe.sin, tmp_path, singe.zeros(1), target="avx2-windows")
    assert b"_fltused" not in (tmp_path / "libmodel.a").read_bytes()


def test_an_unknown_target_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="x86-64, avx2, avx512, aarch64, got 'riscv'"):
        export.c(nn.Linear(3, 2), tmp_path, singe.tensor(X), target="riscv")
