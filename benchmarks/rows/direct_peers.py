"""Other direct solvers, each in its fastest form for a symmetric, positive definite SciPy matrix.

Making one orders and factors. `refactor` keeps the analysis, if the solver can.
"""

import importlib.util

import numpy as np
import scipy.sparse
import scipy.sparse.linalg


class SuperLu:
    module, options = "scipy", {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0}

    @staticmethod
    def stored(matrix):
        return matrix.tocsc()

    def __init__(self, stored):
        self.refactor(stored)

    def refactor(self, stored):
        self.factor = scipy.sparse.linalg.splu(
            stored, **self.options, options={"SymmetricMode": True}
        )

    def solve(self, b):
        return self.factor.solve(b)


class Cholmod:
    """Through scikit-sparse 0.4, which builds on Debian's SuiteSparse."""

    module = "sksparse"

    @staticmethod
    def stored(matrix):
        return matrix.tocsc()

    def __init__(self, stored):
        from sksparse.cholmod import cholesky

        self.factor = cholesky(stored)

    def refactor(self, stored):
        self.factor.cholesky_inplace(stored)

    def solve(self, b):
        return self.factor(b)


class Pardiso:
    module = "pypardiso"
    library = None

    @staticmethod
    def stored(matrix):
        return scipy.sparse.triu(matrix, format="csr")

    def __init__(self, stored):
        import copy

        import pypardiso

        # Making a solver searches the disk for MKL.
        Pardiso.library = Pardiso.library or pypardiso.PyPardisoSolver(mtype=2)
        self.solver, self.matrix = copy.copy(Pardiso.library), stored
        self.solver.pt, self.solver.iparm = self.solver.pt.copy(), self.solver.iparm.copy()
        self._run(12)

    def _run(self, phase, b=None):
        self.solver.set_phase(phase)
        b = np.zeros(self.matrix.shape[0]) if b is None else np.asfortranarray(b)
        return self.solver._call_pardiso(self.matrix, b)

    def refactor(self, stored):
        self.matrix = stored
        self._run(22)

    def solve(self, b):
        return self._run(33, b)

    def __del__(self):
        self.solver.free_memory(everything=True)


PEERS = {"PARDISO": Pardiso, "CHOLMOD": Cholmod, "splu": SuperLu}


def is_installed(module):
    return importlib.util.find_spec(module) is not None


def least_entries(matrix):
    """Of L, with the better of AMD and METIS, and without the zeros that fill up supernodes."""
    from sksparse.cholmod import cholesky

    factors = (cholesky(matrix.tocsc(), ordering_method=method) for method in ("amd", "metis"))
    return min(factor.L().count_nonzero() for factor in factors)
