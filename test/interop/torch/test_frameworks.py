"""Frameworks, written as their manuals say, have Gloo's losses when Tutti stands in."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from jobs import launch
from torch import nn
from torch.utils.data import DataLoader

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
pytest.importorskip("transformers")
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 4


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def make_data():
    tokens = torch.randint(8, (4 * STEPS, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def with_trainer(me):
    arguments = TrainingArguments(
        me.folder / "output",
        use_cpu=True,
        per_device_train_batch_size=2,
        max_steps=STEPS,
        learning_rate=0.03,
        logging_steps=1,
        report_to=[],
    )
    trainer = Trainer(make_model(), arguments, train_dataset=make_data())
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def with_accelerate(me):
    accelerator, model, losses = accelerate.Accelerator(cpu=True), make_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(make_data(), 2))
    for batch in batches:
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.gather_for_metrics(loss.detach()[None]).mean().item())
    return losses


def with_lightning(me):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            loss = self.model(**batch).loss
            losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.03)

    losses = []
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
    trainer = lightning.Trainer(max_epochs=1, default_root_dir=me.folder, **options)
    trainer.fit(Module(), DataLoader(make_data(), 2))
    return losses


def train(model):
    losses, optimizer = [], torch.optim.SGD(model.parameters(), 0.5, foreach=False)
    for batch in DataLoader(make_data(), 4):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def with_tensor_parallelism(me):
    make_model().save_pretrained(me.folder / str(me.rank))
    model = LlamaForCausalLM.from_pretrained(me.folder / str(me.rank), tp_plan="auto")
    return train(model.train())


def with_a_bare_mesh(me):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    return train(nn.parallel.DistributedDataParallel(make_model(), device_mesh=mesh))


def play_torchrun(me):
    if me.rank == 0:
        me.agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        me.store.set("port", str(me.agent.port))
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(me.rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": me.store.get("port").decode()}
    os.environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    os.environ |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "OMP_NUM_THREADS": "1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    "program",
    [with_trainer, with_accelerate, with_lightning, with_tensor_parallelism, with_a_bare_mesh],
)
def test_the_losses_are_gloos(tmp_path, program):
    def run(backend):
        def body(me):
            play_torchrun(me)
            os.environ["TORCH_TUTTI_REPLACE"] = "gloo,nccl" if backend == "tutti" else ""
            (me.folder / f"losses{me.rank}").write_text(json.dumps(program(me)))
            assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == backend
            me.meet()

        (folder := tmp_path / backend).mkdir()
        codes, logs = launch(body, 2, folder, joins=False)
        assert codes == [0, 0], "\n".join(logs)
        return json.loads((folder / "losses0").read_text())

    expected = run("gloo")
    assert run("tutti") == expected  # a sum of two values has no order
    assert len(expected) == STEPS and expected[-1] < expected[0]
