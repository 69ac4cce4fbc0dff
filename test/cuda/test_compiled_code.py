"""The limits that the compiled CUDA code keeps, and the reader that measures them."""

import importlib

import pytest

import torch_sparse_ext as tse
from devices import ROOT

LISTING = """
    Function : kernel
        /*0000*/                   LDG.E.64 R2, desc[UR4][R2.64] ;    /* 0x0 */
        /*0010*/                   LDG.E.U16 R4, desc[UR4][R2.64] ;   /* 0x0 */
        /*0020*/                   LDG.E.64 R6, desc[UR4][R2.64] ;    /* 0x0 */
        /*0030*/                   LDG.E R10, desc[UR4][R6.64] ;      /* 0x0 */
        /*0040*/                   LDGSTS.E.128 [R5], [R2.64] ;       /* 0x0 */
        /*0050*/                   LDGDEPBAR ;                        /* 0x0 */
        /*0060*/                   DEPBAR.LE SB0, 0x1 ;
        /*0070*/                   HMMA.16816.F32.BF16 R8, R4, R6, R8 ;
        /*0080*/               @P1 HMMA.16816.F32.BF16 R8, R4, R6, R8 ;
        /*0090*/              @!P0 BRA 0x10 ;
        /*00a0*/                   FFMA R1, R2, R3, R1 ;
        /*00b0*/               @P2 BRA 0x0 ;
        /*00c0*/                   BRA 0xc0;
"""


@pytest.fixture
def compiled_code(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.tools.compiled_code")


def test_a_listing_whose_figures_are_known(compiled_code):
    (kernel,) = compiled_code.parse(LISTING, " Function kernel:\n  REG:40 STACK:8 SHARED:0")
    (loop,) = kernel.main_loops()
    assert (kernel.registers, kernel.stack_bytes) == (40, 8)
    assert (loop.unit, loop.instructions_per_unit, loop.stages) == ("HMMA", 4.5, 3)
    assert (loop.load_widths, loop.loads_in_flight) == ({2: 1, 4: 1, 8: 1, 16: 1}, 2)


@pytest.fixture
def kernels(compiled_code):
    """Those for sm_90 whose names match."""
    if "9.0" not in (tse.build_info()["cuda_architectures"] or ""):
        pytest.skip("this build has no code for sm_90")
    return lambda pattern: compiled_code.kernels_of(compiled_code.LIBRARY, "sm_90", pattern)


@pytest.mark.integration
def test_half_precision_tiles(kernels):
    tiles = kernels(r"(_tiles<[\w:]*::Tile<|band_tiles<)c10::")
    assert len(tiles) == 24
    for kernel in tiles:
        assert (kernel.stack_bytes, len(kernel.main_loops())) == (0, 4), kernel.name
        for loop in kernel.main_loops():
            assert loop.unit == "HMMA" and loop.instructions_per_unit <= 10, kernel.name
            assert loop.stages >= 3 and loop.count("LDSM") > 0, kernel.name
            assert loop.load_widths == {16: loop.count("LDGSTS")}, kernel.name


@pytest.mark.integration
def test_tiles_of_single_elements(kernels):
    tiles = kernels(r"BitmapTile<c10::\w+, \d, 128")
    assert len(tiles) == 2
    for kernel in tiles:
        (loop,) = kernel.main_loops()
        assert kernel.stack_bytes == 0, kernel.name
        assert loop.unit == "HMMA" and loop.instructions_per_unit <= 10, kernel.name


@pytest.mark.integration
def test_attention_tiles(compiled_code, kernels):
    """The count includes the code for a bias, a cap and hidden pairs, which most steps skip."""
    tiles = kernels("attend_tiles<")
    assert len(tiles) == 31
    for kernel in tiles:
        assert kernel.stack_bytes == 0, kernel.name
        for loop in kernel.main_loops():
            assert loop.count("LDSM") > 0, kernel.name
            assert loop.unit == "HMMA" and loop.instructions_per_unit <= 27, kernel.name
        whole = compiled_code.Loop(kernel.code)
        assert whole.stages >= 2 and whole.count("LDGSTS") > 0, kernel.name


@pytest.mark.integration
def test_csr_products_have_four_loads_in_flight(kernels):
    found = kernels(r"(multiply_rows|multiply_vectors|sample_dots)<(float|c10::\w+), (\d|true)")
    assert len(found) == 15
    for kernel in found:
        assert kernel.stack_bytes == 0, kernel.name
        assert min(loop.loads_in_flight for loop in kernel.main_loops()) >= 4, kernel.name
