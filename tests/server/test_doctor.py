from spillgate.kernels.checks import CHECKS, SPARSE_CHECKS, VARIANT_CHECKS
from spillgate.kernels.cpu.backend import CpuKernels
from spillgate.server.cli import doctor


def test_a_broken_kernel_stands_out_and_sets_the_exit_code(capsys, monkeypatch):
    assert doctor.main(["--device", "cpu"]) == 0
    assert capsys.readouterr().out.count(" ok ") == 2 * len(CHECKS) + len(SPARSE_CHECKS) + len(VARIANT_CHECKS)

    monkeypatch.setattr(CpuKernels, "gather", lambda *_: None)
    assert doctor.main(["--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert [line.split()[1] for line in report.splitlines() if "FAILED" in line] == ["gather"]
    assert "MismatchError: gather" in report
