"""The reader of compiled CUDA code, on a listing whose figures are known."""

import importlib

from devices import ROOT

LISTING = """
    Function : kernel
        /*0000*/                   LDG.E.64 R2, desc[UR4][R2.64] ;    /* 0x0 */
        /*0010*/                   LDG.E.U16 R4, desc[UR4][R2.64] ;   /* 0x0 */
        /*0020*/                   LDGSTS.E.128 [R5], [R2.64] ;       /* 0x0 */
        /*0030*/                   LDGDEPBAR ;                        /* 0x0 */
        /*0040*/                   HMMA.16816.F32.BF16 R8, R4, R6, R8 ;
        /*0050*/               @P1 HMMA.16816.F32.BF16 R8, R4, R6, R8 ;
        /*0060*/              @!P0 BRA 0x10 ;
        /*0070*/                   FFMA R1, R2, R3, R1 ;
        /*0080*/               @P2 BRA 0x0 ;
        /*0090*/                   BRA 0x90;
"""


def test_the_main_loop_and_its_loads(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    compiled_code = importlib.import_module("benchmarks.compiled_code")
    (kernel,) = compiled_code.parse(LISTING, " Function kernel:\n  REG:40 STACK:8 SHARED:0")
    unit, count, loop = kernel.main_loop()
    assert (kernel.registers, kernel.stack_bytes, unit, count, len(loop)) == (40, 8, "HMMA", 2, 6)
    assert compiled_code.load_widths(loop) == {2: 1, 16: 1}
