import pytest

from foothill.kernel.caches import read_caches


def describe_processor(folder, levels, siblings):
    files = {"topology/thread_siblings": siblings}
    for index, (level, size, shared) in enumerate(levels):
        files |= {
            f"cache/index{index}/{n}": v for n, v in {"level": level, "size": size, "shared_cpu_map": shared}.items()
        }
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")
    return folder


@pytest.mark.parametrize(
    ("levels", "siblings", "kilobytes"),
    [
        (
            [(1, "48K", "1,00000001"), (2, "1280K", "1,00000001"), (3, "24576K", "f,ffffffff")],
            "1,00000001",
            (1280, 24576),
        ),
        ([(1, "32K", "1"), (2, "2048K", "f")], "1", (512, 4096)),
        ([(2, "16384K", "1"), (3, "307200K", "3")], "1", (2048, 65536)),
        ([(2, "", "1")], "1", (512, 16384)),
        ([], "1", (512, 16384)),
    ],
)
def test_each_cores_share_of_the_caches(tmp_path, levels, siblings, kilobytes):
    assert read_caches(describe_processor(tmp_path, levels, siblings)) == tuple(size << 10 for size in kilobytes)
