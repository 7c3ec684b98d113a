import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from pmmstan.codegen.source import parse_declarations
from pmmstan.engines.cmdstan import compiler
from pmmstan.engines.cmdstan.compiler import check_syntax, compile_program
from pmmstan.engines.embedded import EmbeddedEngine
from pmmstan.errors import StanError

pytestmark = pytest.mark.cmdstan


@pytest.fixture
def built_programs(executable, monkeypatch, tmp_path):
    """Use an empty cache and mock the C++ build with a copy of `executable`. Return the list of built programs."""
    programs = []

    def mock_build_executable(toolchain, code, shown_path):
        programs.append(code)
        return executable.read_bytes()

    monkeypatch.setenv("PMMSTAN_CACHE", str(tmp_path / "my caché"))
    monkeypatch.setattr(compiler, "_build_executable", mock_build_executable)
    return programs


def test_a_cached_program_starts_no_process(code, executable, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert compile_program(code, "any name.stan") == executable


def test_threads_share_one_build_and_edited_code_is_rebuilt(code, built_programs):
    with ThreadPoolExecutor(8) as pool:
        (shared_executable,) = set(pool.map(compile_program, [code] * 8))
    edited_code = code.replace("lognormal(0, 1)", "lognormal(0, 2)")
    assert compile_program(edited_code) != shared_executable
    assert built_programs == [code, edited_code]


@pytest.mark.parametrize(
    "corrupt_entry",
    [
        lambda path: path.unlink(),
        lambda path: os.truncate(path, 1000),
        lambda path: os.truncate(path.with_name(compiler.MANIFEST_FILENAME), 10),
        lambda path: shutil.rmtree(path.parent),
    ],
)
def test_corrupt_entry_is_rebuilt(code, built_programs, corrupt_entry):
    corrupt_entry(compile_program(code))
    assert b"stan_version_major" in subprocess.check_output([compile_program(code), "info"])
    assert len(built_programs) == 2


def test_unwritable_cache_error_names_environment_variable(code, built_programs, tmp_path):
    (tmp_path / "my caché").write_text("a file is in the way")
    with pytest.raises(StanError, match="PMMSTAN_CACHE"):
        compile_program(code)


@pytest.mark.parametrize("function", [check_syntax, compile_program, EmbeddedEngine])
def test_syntax_error_reports_user_file_and_line(function):
    with pytest.raises(StanError, match=r"(?s)'mes modèles/a b\.stan', line 3.*typo"):
        function("parameters { real a; }\nmodel {\n  a ~ normal(typo, 1);\n}", "mes modèles/a b.stan")


def test_warnings_are_returned(code):
    assert check_syntax(code) == ""
    code_with_warning = "parameters { real a; } model { a ~ normal(1 / 2, 1); }"
    assert "integer division" in check_syntax(code_with_warning)


EDGE_CASE_PROGRAM = """
functions { real f(real data_) { real inner = 1; return inner; } }
data { int<lower=1> n; array[n, 2] real<lower=-1, upper=fmax(1, 2)> a, b; tuple(real, vector[2]) t; /* real no; */ }
transformed data { real hidden = 1; }
parameters { simplex[3] s; real<offset=hidden, multiplier=2> m; cholesky_factor_corr[2] L; // real no;
  row_vector<upper=0>[n] r; }
transformed parameters {
  real first = m > 0 ? 1 : 2, second = f(m);
  for (i in 1:2) { real local = i; }
  array[2] real pair = {m, 1};
  if (m < 1) second = 3;
  matrix[2, 2] last = L * L';
}
"""


def test_parsed_declarations_match_stanc_info(code):
    for program in (code, EDGE_CASE_PROGRAM):
        info = json.loads(check_syntax(program, None, "--info"))
        expected = (tuple(info[block]) for block in ("inputs", "parameters", "transformed parameters"))
        assert tuple(vars(parse_declarations(program)).values()) == tuple(expected)
