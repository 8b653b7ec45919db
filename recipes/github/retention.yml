# Copy this to .github/workflows/, and set the values under `env`. The job fails unless the model passes.
name: Retention
on: [pull_request, workflow_dispatch]
permissions:
  contents: read
env:
  PACKAGE: git+https://github.com/OWNER/REPOSITORY # Where pip finds replay_trainer: a git URL, or a wheel.
  BASE: HuggingFaceTB/SmolLM2-135M-Instruct
  TUNED: OWNER/MODEL # A Hub id, a folder in the repository, or a server's URL.
  BUDGET: overall_accuracy=5,accuracy=20
jobs:
  retention:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4 # The base model's scores.
        with:
          path: ~/.cache/huggingface/replay_trainer
          key: retention-${{ env.BASE }}-${{ github.run_id }}
          restore-keys: retention-${{ env.BASE }}-
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu && pip install "$PACKAGE" openai
      - run: replay-trainer compare "$BASE" "$TUNED" --retention standard --max-drop "$BUDGET" --markdown "$GITHUB_STEP_SUMMARY"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
