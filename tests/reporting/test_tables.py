from asr.reporting.tables import as_columns


def test_cells_stay_text_and_line_up_by_their_width_on_a_screen():
    rows = [("[bold]x[/]", ":smile:", "1"), ("天地", "long " * 40 + "end", "22")]
    assert as_columns(rows).splitlines() == [
        f"[bold]x[/]  {':smile:':203}  1",
        f"天地        {'long ' * 40}end  22",
    ]


def test_numbers_line_up_on_the_right():
    assert as_columns([("a", "1"), ("bc", "100")], justify="right") == "a     1\nbc  100"
