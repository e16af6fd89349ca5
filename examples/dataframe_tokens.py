"""Pads token ids from a DataFrame as Hugging Face models expect them.

Each batch has `input_ids`, an integer `attention_mask`, and `labels` padded with -100. The mask
comes from the lengths, so the real token 0 in the second row stays unmasked.

    python examples/dataframe_tokens.py
"""

import pandas as pd

import agnoload as al


class TaggedSentences(al.Dataset):
    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        row = self.frame.iloc[index]
        return {"input_ids": row["tokens"], "labels": row["tags"]}


def main() -> None:
    frame = pd.DataFrame(
        {
            "tokens": [[11, 12, 13, 14], [21, 0], [31], [41, 42, 43]],
            "tags": [[0, 1, 2, 0], [1, 0], [2], [0, 0, 1]],
        }
    )
    collator = al.PadCollator(
        pad_value={"labels": -100}, mask={"input_ids": "attention_mask"}, mask_dtype="int32"
    )
    loader = al.DataLoader(TaggedSentences(frame), batch_size=2, collate_fn=collator, backend="jax")
    for step, batch in enumerate(loader):
        print(f"batch {step}")
        for name, values in batch.items():
            print(f"  {name}: {values.tolist()}")


if __name__ == "__main__":
    main()
