import re

from examples import kalman_forecast


def test_the_script_reports_and_draws(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(kalman_forecast.EPOCHS, "adam", 50)
    kalman_forecast.main(["--picture", str(tmp_path / "forecast.png")])
    printed = capsys.readouterr().out
    ekf, adam = map(float, re.findall(r"RMSE ([\d.]+)", printed))
    assert ekf < adam
    assert 88 <= int(re.search(r"holds (\d+)%", printed)[1]) <= 99
    assert (tmp_path / "forecast.png").read_bytes().startswith(b"\x89PNG")
