"""TRL's two distillation trainers, set up to learn from given answers."""

import torch
import trl
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer


class GivenAnswers(trl.DistillationTrainer):
    """TRL's chunked divergence on plain batches. As it comes, this trainer takes only answers that it samples."""

    get_train_dataloader = Trainer.get_train_dataloader
    _get_train_sampler = Trainer._get_train_sampler
    _prepare_inputs = Trainer._prepare_inputs

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.data_collator = self._collate

    @staticmethod
    def _collate(rows: list[dict]) -> dict:
        """All but the first token count as the completion, so that a batch is padded on one side only."""
        batch = padded(rows)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        parts = {"prompt_ids": ids[:, :1], "prompt_mask": mask[:, :1]}
        parts |= {"completion_ids": ids[:, 1:], "completion_mask": mask[:, 1:]}
        return parts | {"tool_mask": (batch["labels"][:, 1:] >= 0).long(), "labels": batch["labels"]}


def padded(rows: list[dict]) -> dict:
    ids, labels = ([torch.tensor(row[name]) for row in rows] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(one) for one in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def classes(cell: dict) -> tuple[type, type]:
    if "gkd" not in cell["contender"]:
        return GivenAnswers, trl.DistillationConfig
    from trl.experimental import gkd

    return gkd.GKDTrainer, gkd.GKDConfig


def settings(cell: dict, student) -> tuple[dict, dict]:
    """The config's own fields, and the trainer's own arguments. The teacher's vocabulary is cut to the student's."""
    options = {"dtype": torch.bfloat16, "device_map": {"": student.device}}
    teacher = AutoModelForCausalLM.from_pretrained(
        cell["teacher_model"], attn_implementation=student.config._attn_implementation, **options
    )
    teacher.resize_token_embeddings(student.config.vocab_size)
    if cell["tuned"]:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=teacher, fused_linear_cross_entropy=False)
    if "gkd" in cell["contender"]:
        return {"beta": 0.5, "lmbda": 0.0}, {"teacher_model": teacher, "data_collator": padded}
    return {"beta": 0.5}, {"teacher_model": teacher}
