"""Everything that can be set about a run. Each field is a flag of the same name."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from whiffletree.proxy.api_client import EndpointConfig
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.proxy.sglang.config import SGLangConfig
from whiffletree.rollout.execution.assignment import Assignment
from whiffletree.rollout.execution.runner import RolloutConfig
from whiffletree.rollout.execution.scheduler import SchedulerConfig
from whiffletree.rollout.filters import Filters
from whiffletree.rollout.verifiers.judge import JudgeConfig

type _Fraction = Annotated[float, Meta(ge=0, lt=1)]
type _Share = Annotated[float, Meta(ge=0, le=1)]
type _Weight = Annotated[float, Meta(ge=0)]
type _Rate = Annotated[float, Meta(gt=0)]
type _Count = Annotated[int, Meta(ge=0)]
type _Size = Annotated[int, Meta(ge=1)]
type StoredType = Literal["float32", "bfloat16"]
type ExportForm = Literal["merged", "adapter"]


MAY_ALWAYS_CHANGE = (
    *("run_dir", "mesh", "cache_tokens", "concurrency", "cli_concurrency", "ray_address"),
    *("max_failed_share", "judge_url", "judge_concurrency", "judge_seconds"),
    *("keep_files", "keep_file_bytes", "built_images"),
    *SGLangConfig.__struct_fields__,
)
"""When a run is resumed: these say where it runs, not what it does."""


def _says(text: str) -> Meta:
    return Meta(description=text)


class ObjectiveConfig(Struct, frozen=True, kw_only=True):
    loss: Annotated[str, _says("The name of the policy's loss under GRPO and PPO.")] = "clipped"
    advantage: Annotated[
        str, _says("The name of the estimator that turns a group's rewards into GRPO's advantages.")
    ] = "standardised"
    clip_low: Annotated[_Fraction, _says("The ratio is clipped at 1 minus this.")] = 0.2
    clip_high: Annotated[_Weight, _says("The ratio is clipped at 1 plus this.")] = 0.28
    importance_cap: Annotated[_Rate, _says("Cap on the trainer-to-sampler weight.")] = 2.0
    kl_weight: Annotated[_Weight, _says("Weight of the KL from the reference policy.")] = 0.0
    gamma: Annotated[_Share, _says("PPO's discount for each sampled token.")] = 1.0
    gae_lambda: Annotated[_Share, _says("Below 1, PPO trusts its critic's later values.")] = 1.0
    value_clip: Annotated[_Rate, _says("How far a step may pull the critic's values.")] = 0.5
    length_penalty: Annotated[_Weight, _says("Taken off the reward per sampled token.")] = 0.0
    tool_call_penalty: Annotated[_Weight, _says("Taken off the reward per tool call.")] = 0.0
    filters: Filters = Filters()


class OptimiserConfig(Struct, frozen=True, kw_only=True):
    adam_beta1: Annotated[_Fraction, _says("Decay of Adam's mean.")] = 0.9
    adam_beta2: Annotated[_Fraction, _says("Decay of Adam's variance.")] = 0.98
    weight_decay: Annotated[_Weight, _says("Decoupled weight decay.")] = 0.0
    max_gradient_norm: Annotated[_Rate, _says("Larger gradients are scaled to this.")] = 1.0


class LoraConfig(Struct, frozen=True, kw_only=True):
    lora_rank: Annotated[_Count, _says("Above 0, only a LoRA adapter of this rank is trained.")] = 0
    lora_alpha: Annotated[_Weight, _says("Scales it by alpha / rank; 0 for twice the rank.")] = 0.0
    lora_targets: Annotated[str, _says("As q_proj,v_proj. Unset, all that can take one.")] = ""


class PolicyConfig(Struct, frozen=True, kw_only=True):
    model: Annotated[str, _says("A hub name, a Hugging Face folder, or `tiny`.")] = ""
    mesh: Annotated[
        str, _says("Sizes of data, fsdp, expert, sequence and tensor, as fsdp=-1,tensor=2.")
    ] = ""
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"],
        _says("Compute type; auto is bfloat16 on accelerators and float32 on a CPU."),
    ] = "auto"
    thinking: Annotated[bool, _says("False closes the model's reasoning in each prompt.")] = True
    chat_template: Annotated[
        Literal["auto", "chatml"],
        _says("auto keeps a model's template if it has a tool format; chatml replaces it by ours."),
    ] = "auto"
    cache_tokens: Annotated[_Size, _says("Tokens in the sampler's key-value cache.")] = 65536


class HostsConfig(Struct, frozen=True, kw_only=True):
    coordinator: Annotated[
        str, _says("For several hosts: process 0's HOST:PORT, or `auto` on Cloud TPU and Slurm.")
    ] = ""
    process_count: Annotated[_Size, _says("How many processes meet at the coordinator.")] = 1
    process_index: Annotated[_Count, _says("Which of them this is, from 0.")] = 0


class RunConfig(Struct, frozen=True, kw_only=True):
    """What `train`, `collect` and `evaluate` share."""

    run_dir: Annotated[str, _says("The run's folder. The same command resumes it.")] = ""
    tasks: Annotated[str, _says("`builtin`, a file, a folder, hf:NAME or file.py:function.")] = (
        "builtin"
    )
    space: Annotated[str, _says("file.py:name of a harness space of your own.")] = ""
    seed: Annotated[_Count, _says("Seeds the order of tasks and all sampling.")] = 0
    ray_address: Annotated[str, _says("A Ray cluster on which to run the episodes.")] = ""
    policy: PolicyConfig = PolicyConfig()
    servers: SGLangConfig = SGLangConfig()
    rollouts: RolloutConfig = RolloutConfig()
    judging: JudgeConfig = JudgeConfig()


type _EvalEpisodes = Annotated[_Count, _says("Episodes in each evaluation, on held-out tasks.")]


class EvalConfig(RunConfig, frozen=True, kw_only=True):
    harnesses: Annotated[
        str, _says("Sets, ids, CLIs or files. Unset, held_out and those that a run trained in.")
    ] = ""
    eval_episodes: _EvalEpisodes = 144
    eval_tasks: Annotated[
        _Count,
        _says("Use a sample of so many tasks, so that each meets more harnesses; 0 for all."),
    ] = 0
    attempts: Annotated[_Size, _says("Runs each of --eval_episodes so often, for pass@k.")] = 1
    against: Annotated[str, _says("A run, or an evaluation's shard, to compare with.")] = ""
    behaviours: Annotated[bool, _says("If a judge is named, it marks six behaviours.")] = True
    relaying: EndpointConfig = EndpointConfig()


class CollectConfig(RunConfig, frozen=True, kw_only=True):
    harnesses: Annotated[
        str, _says("Sampled in: sets, ids, random:N, CLIs or files, comma-separated.")
    ] = "train"
    steps: Annotated[_Count, _says("Batches of episodes; in training, a step for each.")] = 300
    assignment: Assignment = Assignment()
    batching: SchedulerConfig = SchedulerConfig()


class TrainConfig(CollectConfig, frozen=True, kw_only=True):
    shards: Annotated[str, _says("A run whose stored episodes to learn from.")] = ""
    repeat_shards: Annotated[
        bool, _says("With --shards, go back to the first batch after the last one.")
    ] = False
    sft_min_reward: Annotated[
        float, _says("With --shards, SFT imitates only episodes with at least this reward.")
    ] = 1.0
    eval_episodes: _EvalEpisodes = 144
    eval_harnesses: Annotated[
        str,
        _says("Harnesses to evaluate in. Unset, held_out and those named in --harnesses."),
    ] = ""
    eval_every: Annotated[_Count, _says("Steps between evaluations; 0 for first and last.")] = 0
    algorithm: Annotated[Literal["grpo", "ppo", "sft"], _says("What each step does.")] = "grpo"
    learning_rate: Annotated[_Rate, _says("Of the algorithm's steps.")] = 1e-6
    epochs: Annotated[_Size, _says("Times that GRPO or PPO goes through each batch.")] = 1
    minibatches: Annotated[_Size, _says("Updates in each epoch, on a share of the episodes.")] = 1
    critic: Annotated[
        Literal["separate", "head"], _says("PPO's: a copy of the policy, or a head on it.")
    ] = "separate"
    critic_learning_rate: Annotated[_Rate, _says("Of the critic's own optimiser.")] = 1e-5
    critic_warmup_steps: Annotated[_Count, _says("First steps, which train only the critic.")] = 0
    warm_start_steps: Annotated[_Count, _says("SFT steps on reference solutions, first.")] = 0
    warm_start_learning_rate: Annotated[_Rate, _says("Falls linearly over those steps.")] = 1e-5
    demonstrations_per_step: Annotated[_Size, _says("Episodes in each SFT step.")] = 16
    pack_tokens: Annotated[
        _Count, _says("Tokens on a device at once, a multiple of 128; 0 for --max_context.")
    ] = 0
    remat: Annotated[bool, _says("Recompute layers in the backward pass, to save memory.")] = True
    profile_steps: Annotated[str, _says("Steps to capture a JAX profile of, as 3,10.")] = ""
    checkpoint_every: Annotated[_Size, _says("Steps between checkpoints.")] = 20
    keep_checkpoints: Annotated[_Size, _says("How many of the latest are kept.")] = 2
    keep_shards: Annotated[_Count, _says("Latest steps whose shards are kept; 0 for all.")] = 0
    probe_tolerance: Annotated[
        _Weight,
        _says(
            "How far the sampler's log-probs may be from the trainer's before the run stops; "
            "0 means 0.001, or 0.5 in bfloat16."
        ),
    ] = 0.0
    export_dtype: Annotated[StoredType, _says("bfloat16 rounds small updates away.")] = "float32"
    export_as: Annotated[ExportForm, _says("With LoRA: a whole model, or for PEFT.")] = "merged"
    lora: LoraConfig = LoraConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimiser: OptimiserConfig = OptimiserConfig()
    hosts: HostsConfig = HostsConfig()


class ServeConfig(Struct, frozen=True, kw_only=True):
    run_dir: Annotated[str, _says("Where finished episodes are stored.")] = "runs/serve"
    host: Annotated[str, _says("Beyond loopback, the control routes need a token.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), _says("0 picks a free one.")] = 8000
    seed: Annotated[_Count, _says("Seeds all sampling.")] = 0
    finish_seconds: Annotated[
        _Rate, _says("An episode expires if it is not finished this long after its time is up.")
    ] = 3600.0
    policy: PolicyConfig = PolicyConfig()
    servers: SGLangConfig = SGLangConfig()
    sampling: SamplingConfig = SamplingConfig()
