"""What `detalign run --estimate` refuses before it times anything."""

import pytest
from typer.testing import CliRunner

from detalign.cli.main import app
from detalign.common.errors import InputError


@pytest.mark.parametrize("flag", ["--slurm", "--extend", "--require-ship"])
def test_a_flag_that_an_estimate_would_ignore_is_refused(tmp_path, flag):
    (file := tmp_path / "e.yaml").touch()
    with pytest.raises(InputError, match=f"Remove .*`{flag}`"):
        CliRunner().invoke(app, ["run", str(file), "--estimate", flag], catch_exceptions=False)
