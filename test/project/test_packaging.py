"""What can be checked of the packages without building them. contrib/packages.sh builds them."""

import re
import shutil

import pytest

SPACK = "packaging/spack/spack_repo/tutti/packages/tutti/package.py"


def test_debians_symbols_file_lists_the_public_functions(shell, source):
    exported = shell.run("nm", "-D", "--defined-only", shell.prefix / "lib/libtutti.so").stdout
    public = set(re.findall(r" (tutti_(?!inspect_)\w+)@@", exported))
    listed = re.findall(r"(?m)^ (tutti_\w+)@", (source / "debian/libtutti0.symbols").read_text())
    assert len(public) > 40 and set(listed) == public


@pytest.mark.parametrize("recipe", ["debian/rules", "packaging/conda/build.sh", SPACK])
def test_a_recipe_gives_configure_only_options_that_it_has(shell, source, recipe):
    """configure only warns of an option that it does not know."""
    option = r"--with(?:out)?-([a-z][a-z-]*)"
    given = set(re.findall(option, (source / recipe).read_text()))
    known = set(re.findall(option, shell.run(source / "configure", "--help").stdout))
    assert len(given) > 2 and given <= known


def test_the_tarball_has_every_file_of_the_repository(shell, source, build):
    if not shutil.which("git") or not (source / ".git").exists():
        pytest.skip("the sources are not a git checkout")
    tracked = shell.run("git", "-C", source, "ls-files").stdout.split()
    # make names a source by its path from the build folder, or from the top of the sources.
    named = build.variable("DISTFILES")
    packed = {(folder / name).resolve() for name in named for folder in (build.folder, source)}
    assert [name for name in tracked if source / name not in packed] == [".gitignore"]
