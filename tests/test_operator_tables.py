from docs.operator_tables import PAGE, current_page


def test_the_page_of_operators_is_up_to_date():
    assert PAGE.read_text() == current_page(), "run `python -m docs.operator_tables`"
