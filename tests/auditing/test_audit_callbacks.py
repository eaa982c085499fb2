"""Real runs of transformers' Trainer and of Lightning, and their wrappers of an optimizer."""

import os
import sys
from unittest import mock

import pytest
import torch
from audit_support import audited, parameters

import truestep
from truestep import callbacks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _no_state_is_left():
    """accelerate keeps its settings in the process."""
    with mock.patch.dict(os.environ):
        yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


def train_with_transformers(folder, *extra, **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        bf16=True,
        use_cpu=True,
        learning_rate=0.01,
        weight_decay=0.1,
        warmup_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": x, "labels": x} for x in torch.randint(16, (12, 6))]
    model, audit = transformers.LlamaForCausalLM(config), callbacks.TrainerAudit(**options)
    for each in extra:
        each(model)
    assert audit.report.verdict == "skip"
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[audit]).train()
    return audit.report


def test_transformers_trainer(tmp_path):
    """As in docs/audit.md."""
    report = train_with_transformers(tmp_path, cases=None)
    report.assert_passed()
    assert (report.target, report.audited_steps) == ("AdamW", 3)
    report = train_with_transformers(tmp_path, lambda x: setattr(x, "zero_grad", int), cases=None)
    assert (report.failure.step, report.failure.tensor) == (2, "model.embed_tokens.weight")


def fit(library, kind, audit, **options):
    torch.manual_seed(0)
    module = type("Module", (kind, library.LightningModule), {})()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = library.Trainer(
        accelerator="cpu",
        max_epochs=1,
        enable_model_summary=False,
        callbacks=[audit],
        **quiet,
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=2))
    assert not any(each._optimizer_step_pre_hooks for each in trainer.optimizers)
    return audit.report


class Automatic:
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.second(self.first(batch)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(Automatic):
    cleared = 2

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for each in self.optimizers():
            each.step()
        for each in self.optimizers()[: self.cleared]:
            each.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), lr=0.1) for each in (self.first, self.second)]


@pytest.mark.parametrize("name", ["lightning", "pytorch_lightning"])
def test_lightning(name):
    library, audit = __import__(name), callbacks.LightningAudit(cases=None)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "precision": "bf16-mixed"}
    report = fit(library, Automatic, audit, **options)
    assert (report.verdict, report.audited_steps) == ("pass", 3), str(report)
    report = fit(library, Manual, audit)
    assert (report.verdict, report.target, report.steps) == ("pass", "SGD and SGD", 6)
    failure = fit(library, type("Forgetful", (Manual,), {"cleared": 1}), audit).failure
    assert (failure.step, failure.tensor) == (2, "second.weight")


def test_wrapped_optimizers():
    import accelerate
    import lightning

    accelerator, fabric = accelerate.Accelerator(cpu=True), lightning.Fabric(accelerator="cpu")
    for wrap in (accelerator.prepare_optimizer, fabric.setup_optimizers):
        report = audited(wrap(torch.optim.SGD(parameters(3), lr=0.1)))
        assert (report.verdict, report.target, report.steps) == ("pass", "SGD", 2)

    class ByHand(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.audit = truestep.audit(module.optimizers(), model=module)

        def on_train_end(self, trainer, module):
            self.audit.close()
            self.report = self.audit.report

    report = fit(lightning, Manual, ByHand())
    assert (report.verdict, report.target, report.steps) == ("pass", "SGD and SGD", 6)


def test_each_needs_only_its_own_library(monkeypatch):
    monkeypatch.delitem(vars(callbacks), "TrainerAudit", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    try:
        with pytest.raises(truestep.UsageError, match="needs transformers installed"):
            callbacks.TrainerAudit()
    finally:
        del callbacks.TrainerAudit
    assert callbacks.LightningAudit().report.verdict == "skip"


def test_bad_arguments_show_before_the_run():
    with pytest.raises(truestep.UsageError, match="every must be"):
        callbacks.LightningAudit(every=0)
    with pytest.raises(TypeError, match="evry"):
        callbacks.LightningAudit(evry=2)
