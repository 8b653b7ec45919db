from replay_trainer.report.text import quoted


def test_a_long_answer_is_quoted_with_its_start_and_its_result():
    answer = "Carla has 5 bags. " + "Let us think. " * 40 + "\nThe answer is 105."
    shown = quoted(answer)
    assert shown.startswith("Carla has 5 bags.") and shown.endswith("\\nThe answer is 105.") and len(shown) < 170
    assert quoted(answer, keep_end=True).startswith("…") and quoted("Short.") == "Short."
