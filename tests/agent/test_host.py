import os

from gpuledger_agent.host import find_drivers, read_host, with_drivers


def write(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)


def test_attributes_have_the_names_that_nomad_gives_them(tmp_path):
    write(tmp_path, "proc/cpuinfo", "model name\t: Some  CPU\ncpu MHz\t\t: 2596.143\n")
    write(tmp_path, "etc/os-release", 'ID_LIKE="fedora"\nID="rhel"\nVERSION_ID="9.3"\n')
    host = read_host(tmp_path)
    wanted = {"os.name": "redhat", "os.version": "9.3", "cpu.modelname": "Some CPU"}
    wanted |= {"cpu.frequency": "2600", "cpu.numcores": str(os.cpu_count())}
    assert wanted.items() <= host.attributes.items()
    assert host.cpu_mhz == 2600 * os.cpu_count()


def test_the_top_clock_counts_and_not_the_present_one(tmp_path):
    write(tmp_path, "proc/cpuinfo", "cpu MHz\t\t: 800.0\n")
    write(tmp_path, "sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq", "3500000\n")
    assert read_host(tmp_path).attributes["cpu.frequency"] == "3500"


def test_what_cannot_be_read_is_left_unset(tmp_path):
    assert {"os.name", "os.version", "cpu.modelname"}.isdisjoint(read_host(tmp_path).attributes)


def test_drivers_are_the_runtimes_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "podman").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    host = with_drivers(read_host(), find_drivers())
    assert (host.drivers, host.attributes["driver.podman"]) == (("podman",), "1")
