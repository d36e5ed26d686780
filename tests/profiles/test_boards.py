import pytest

import npufit
from npufit.profiles import boards
from npufit.profiles.load import aliases, load_profile, read_toml, shipped_folders
from npufit.runtime.plugins import vendors

from graphs import small_net


@pytest.mark.parametrize(
    ("given", "target"),
    [
        ("Orange Pi 5", "rk3588"),
        ("orangepi5-plus", "rk3588"),
        ("Orange Pi 3B", "rk3566"),
        ("rock_5b+", "rk3588"),
        ("Radxa ROCK 5B Plus", "rk3588"),
        ("RK3588S", "rk3588"),
        ("Luckfox Pico Mini B", "rv1106"),
        ("rdk-x5", "x5"),
        ("LuckFox Pico", "rv1106"),
        ("milkv-duo", "cv180x"),
        ("Milk-V Duo S", "sg2002"),
        ("X Elite", "x-elite"),
        ("Ascend 910B4", "ascend910b4"),
    ],
)
def test_a_board_stands_for_its_chip(given, target):
    assert load_profile(given).name == target


def test_the_result_says_which_chip_it_is(cli, save):
    path = save(small_net())
    outcome = cli("check", path, "--target", "luckfox-pico", "--json")
    assert outcome.json["target"] == "rv1106"
    assert "the Luckfox Pico has the RV1103, which is the target rv1106" in outcome.json["notices"]
    assert not any("is the target" in notice for notice in npufit.check(path, "RV1106").notices)


def test_a_board_of_nearly_that_name_is_not_taken():
    with pytest.raises(
        npufit.NpufitError, match=r"'Orange Pi 5B' \(RK3588S\).*give your board's chip"
    ):
        load_profile("Orange Pi 5BB")


@pytest.mark.parametrize(
    ("given", "chips"),
    [("reCamera", ("SG2002", "RV1126B")), ("Orange Pi AIpro", ("Ascend 310B1", "Ascend 310B4"))],
)
def test_a_name_of_boards_with_several_chips_is_refused_with_each(given, chips):
    with pytest.raises(npufit.NpufitError) as refusal:
        load_profile(given)
    assert all(f"({chip})" in str(refusal.value) for chip in chips)


def test_each_spelling_stands_for_one_target_of_its_vendor():
    folders, known = shipped_folders(), aliases()
    files = [vendor.profiles / boards.FILE for vendor in vendors().values()]
    for file in (file for file in files if file.exists()):
        tables = read_toml(file)
        del tables["format"]
        for spelling, alias in boards.aliases_in(tables):
            assert folders[alias.target].parent == file.parent
            assert known[spelling].target == load_profile(spelling).name == alias.target
