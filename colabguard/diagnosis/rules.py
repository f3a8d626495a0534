"""What libraries say when they fail. To teach ColabGuard a message, add its phrase here and its log to the tests.

Phrases are lower case and are looked for within one line. `*` stands for any text and a leading `^` for the start
of the line. They are not regular expressions, so none can backtrack. The first rule that matches wins.
"""

from __future__ import annotations

from dataclasses import dataclass

from colabguard.records import Cause


@dataclass(frozen=True)
class Rule:
    cause: Cause
    summary: str  # follows "Attempt 1 "
    phrases: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    types: tuple[str, ...] = ()  # exception classes that mean this whatever their message
    in_worker: bool = False


_LESS_RAM = "Lower the batch size or the number of loader workers, or load the data in parts."
_LESS_GPU = "Lower the batch size, or use mixed precision or smaller inputs."
_NO_WORKERS = "Run with num_workers=0 to see the failure in the main process."

HOST_OOM = Rule(
    Cause.HOST_OOM,
    "ran out of RAM",
    (
        "defaultcpuallocator: can't allocate memory",  # PyTorch
        "defaultcpuallocator: not enough memory",
        "oom when allocating tensor*device:cpu",  # TensorFlow
        "oom when allocating tensor*by allocator *cpu",
        "oom when allocating tensor*by allocator *host",
        "device:cpu*failed to allocate memory",
        "out of memory allocating * bytes",  # XLA on the CPU
        "unable to allocate * for an array with shape",  # NumPy
        "insufficient memory*failed to allocate",  # OpenCV
        "std::bad_alloc",
        "cannot allocate memory",  # ENOMEM
        "alloc error - possibly out of cpu ram",  # AlexeyAB's darknet
        "failed to *alloc * mib",
        "^malloc error",  # darknet
        "^memory allocation of * bytes failed",  # Rust: tokenizers, polars
        "alloc of size * failed",  # Arrow
        "error tokenizing data. c error: out of memory",  # pandas
        "openblas*memory allocation*failed",
        "java.lang.outofmemoryerror",
        "javascript heap out of memory",
        "out of memory: kill*process",  # Linux
        "oom-kill event",  # Slurm
        "oom_kill event",
        "oomkilled",  # Docker, Kubernetes
        "killed due to the node running low on memory",  # Ray
        "session crashed after using all available ram",  # Colab
        "tried to allocate more memory than is available",  # Kaggle
        "exit codes of the workers are*sigkill",  # joblib
        ": memory exhausted",  # GNU tools
    ),
    (_LESS_RAM,),
    types=("MemoryError", "_ArrayMemoryError", "ArrowMemoryError"),
)
GPU_OOM = Rule(
    Cause.GPU_OOM,
    "ran out of GPU memory",
    (
        "cuda out of memory",  # PyTorch
        "hip out of memory",
        "xpu out of memory",
        "mps backend out of memory",
        "cuda error: out of memory",  # also darknet
        "cuda runtime error (2)",
        "cuda_error_out_of_memory",
        "cudaerrormemoryallocation",
        "cuda failure*out of memory",  # NCCL
        "cudamalloc failed: out of memory",
        "cublas_status_alloc_failed",
        "cudnn_status_alloc_failed",
        "cudnn_status_internal_error_device_allocation_failed",
        "cusolver_status_alloc_failed",
        "cusparse_status_alloc_failed",
        "cufft_alloc_failed",
        "oom when allocating tensor",  # TensorFlow
        "dst tensor is not initialized",
        "out of memory while trying to allocate",  # XLA
        "resource_exhausted*failed to allocate request for",
        "no executable batch size found",  # Accelerate
    ),
    (_LESS_GPU,),
    types=("OutOfMemoryError", "ResourceExhaustedError"),
)
SHM_FULL = Rule(
    Cause.SHM_FULL,
    "ran out of shared memory (/dev/shm)",
    (
        "dataloader worker*killed by signal: bus error",
        "unexpected bus error encountered in worker",
        "unable to write to file </torch_",
        "unable to allocate shared memory",
        "unable to resize file </torch_",
        "no space left on device*/dev/shm",
        "/dev/shm*no space left on device",
    ),
    ("Use fewer loader workers, or none. In Docker, start the container with a larger --shm-size.",),
)
WORKER_KILLED = Rule(
    Cause.HOST_OOM,
    "ran out of RAM in a loader's worker",
    ("dataloader worker*killed by signal: killed",),
    (_LESS_RAM,),
    in_worker=True,
)
WORKER_CRASHED = Rule(
    Cause.NATIVE_CRASH,
    "crashed in a loader's worker",
    (
        "dataloader worker*killed by signal: segmentation fault",
        "dataloader worker*killed by signal: aborted",
        "dataloader worker*killed by signal: floating",
        "dataloader worker*killed by signal: illegal",
        "unexpected segmentation fault encountered in worker",
        "unexpected floating-point exception encountered in worker",
    ),
    (_NO_WORKERS, "Look for a damaged sample, or a library that does not survive a fork."),
    in_worker=True,
)
CRASH = Rule(
    Cause.NATIVE_CRASH,
    "crashed in native code",
    (
        "segmentation fault",
        "fatal python error: aborted",
        "fatal python error: bus error",
        "fatal python error: floating",
        "illegal instruction",
        "(core dumped)",
        "double free or corruption",
        "free(): ",
        ": assertion `*' failed",
        "malloc(): ",
        "corrupted size vs. prev_size",
        "stack smashing detected",
        "terminate called after throwing",
    ),
    ("Check the input that was being read, and that compiled packages match. A smaller batch will not help.",),
)
DEVICE_CRASH = Rule(
    Cause.NATIVE_CRASH,
    CRASH.summary,
    ("an illegal memory access was encountered", "cuda_error_illegal_address", "exit codes of the workers are*sigsegv"),
    CRASH.advice,
)
WORKER_LOST = Rule(Cause.NATIVE_CRASH, "lost a loader's worker", advice=(_NO_WORKERS,), in_worker=True)
PROBABLY_HOST_OOM = Rule(Cause.HOST_OOM, "was killed, most likely for using too much RAM", advice=(_LESS_RAM,))
KILLED = Rule(
    Cause.KILLED,
    "was killed from outside (SIGKILL)",
    advice=(
        "Nothing shows memory pressure. Look for what sent the signal: a kill command, a scheduler or a time limit.",
    ),
)
DEVICE_ASSERT = Rule(
    Cause.USER_ERROR,
    "failed a check on the GPU",
    ("device-side assert triggered", "assertion `t >= 0 && t < n_classes` failed", "srcindex < srcselectdimsize"),
    ("A label or token index is probably out of range. Run one batch on the CPU to see which.",),
)
DRIVER = Rule(
    Cause.ENVIRONMENT,
    "found no usable GPU, or a driver that does not match",
    (
        "cuda driver version is insufficient",
        "nvidia driver on your system is too old",
        "found no nvidia driver",
        "no cuda gpus are available",
        "no cuda-capable device is detected",
        "not compiled with cuda enabled",
        "torch.cuda.is_available() is false",
        "no kernel image is available",
        "driver/library version mismatch",
        "couldn't communicate with the nvidia driver",
        "invalid device ordinal",
        "busy or unavailable",
        "uncorrectable ecc error",
        "loaded runtime cudnn library",
        "cudnn version incompatibility",
        "dnn library is not found",
        "dnn library initialization failed",
        "libdevice not found",
        "unable to initialize backend",
        "unknown backend*gpu",
        "no supported gpu backend found",
        "gpu device not found",
    ),
    ("Choose a runtime with a GPU, and install the framework's build for its CUDA version.",),
)
CUDA_LIBRARY = Rule(
    Cause.UNKNOWN,
    "failed inside cuDNN or cuBLAS",
    (
        "cudnn_status_not_initialized",
        "cudnn_status_internal_error",
        "cudnn_status_execution_failed",
        "cublas_status_not_initialized",
        "cublas_status_execution_failed",
        "failed to get convolution algorithm",
        "unable to find a valid cudnn algorithm",
        "blas gemm launch failed",
    ),
    ("A full GPU, an index out of range and mismatched versions all say this. Run one small batch on the CPU.",),
)
DIVERGED = Rule(
    Cause.DIVERGED,
    "diverged: the loss became NaN",
    (
        "model diverged with loss = nan",
        "nan loss during training",
        "loss is nan",
        "loss is inf",
        "loss became nan",
        "loss became infinite or nan",
        "training has diverged",
        "returned nan values in its",
        "tensor had nan values",
        "for gradients from `parameters` is non-finite",
    ),
    ("Lower the learning rate, clip the gradients, and check the data for NaN. With float16, try bfloat16.",),
    types=("NanLossDuringTrainingError",),
)

RULES = (
    # These come first because their messages, or those that follow in their wake, read like memory failures.
    DEVICE_ASSERT,
    Rule(
        Cause.ENVIRONMENT,
        "could not load a library",
        ("cannot allocate memory in static tls block", "error while loading shared libraries", "undefined symbol: "),
        ("Reinstall the package so that it matches this runtime, then restart the runtime.",),
    ),
    Rule(
        Cause.ENVIRONMENT,
        "ran into a service's quota",
        ("quota exceeded for", "exceeded your current quota", "resource has been exhausted", "too many requests"),
        ("Wait and try again, or raise the quota. This is not the runtime's memory.",),
    ),
    Rule(
        Cause.ENVIRONMENT,
        "ran out of file descriptors or threads",
        ("too many open files", "received 0 items of ancdata", "can't start new thread"),
        ("Close files after use. With a DataLoader, use fewer workers, and copy the batches that you keep.",),
    ),
    SHM_FULL,
    Rule(
        Cause.DISK_FULL,
        "ran out of disk space",
        (
            "no space left on device",
            "disk quota exceeded",
            "[errno 27] file too large",
            "not enough disk space",
            "database or disk is full",
            "pytorchstreamwriter failed writing file",
            "enforce fail at inline_container*unexpected pos",
            "drive storage quota has been exceeded",
        ),
        ("Delete old checkpoints and caches, or write elsewhere. On Drive, empty the bin too.",),
    ),
    WORKER_KILLED,
    # CuPy and RAPIDS word a full GPU as others word full RAM.
    Rule(Cause.GPU_OOM, GPU_OOM.summary, ("(allocated so far", "bad_alloc*cuda error"), GPU_OOM.advice),
    HOST_OOM,
    Rule(
        Cause.GPU_OOM,
        "ran out of TPU memory",
        (
            "out of memory in memory space hbm",
            "attempting to allocate*that was not possible",
            "attempting to reserve*that was not possible",
        ),
        (_LESS_GPU,),
    ),
    GPU_OOM,
    Rule(
        Cause.HOST_OOM,
        HOST_OOM.summary,
        ("^out of memory", "error: out of memory", "fatal: out of memory"),
        HOST_OOM.advice,
    ),
    WORKER_CRASHED,
    DEVICE_CRASH,
    Rule(
        Cause.STALLED,
        "waited in vain for another process",
        ("dataloader timed out after", "watchdog caught collective operation timeout"),
        ("Find what the other process was waiting for. For a loader, try num_workers=0.",),
    ),
    Rule(Cause.TIMED_OUT, "ran out of time", ("cancelled at*due to time limit",), ("Save checkpoints and resume.",)),
    DRIVER,
    CUDA_LIBRARY,
    Rule(
        Cause.ENVIRONMENT,
        "needs a package or program that is missing or does not match",
        (
            "no module named",
            ": command not found",
            "^sh: *: not found",
            "^/bin/sh: *: not found",
            "cannot open shared object file",
            "may indicate binary incompatibility",
            "compiled using numpy 1.x cannot be run",
            "no matching distribution found",
            "operator torchvision::nms does not exist",
        ),
        ("Install the version that the code needs. Restart the runtime if another version was already imported.",),
        types=("ImportError", "ModuleNotFoundError", "PackageNotFoundError"),
    ),
    Rule(
        Cause.ENVIRONMENT,
        "could not reach the network or Drive",
        (
            "temporary failure in name resolution",
            "name or service not known",
            "could not resolve host",
            "unable to resolve host",
            "network is unreachable",
            "connection refused",
            "connection reset by peer",
            "connection timed out",
            "max retries exceeded with url",
            "couldn't connect to",
            "certificate_verify_failed",
            "url fetch failure",
            "transport endpoint is not connected",
            "input/output error*/content/drive",
        ),
        ("Check the connection, the address and any token, or mount Drive again. Then run it again.",),
        types=(
            "URLError",
            "HTTPError",
            "HTTPStatusError",
            "HfHubHTTPError",
            "SSLError",
            "ConnectError",
            "ReadTimeout",
            "ConnectTimeout",
            "IncompleteRead",
        ),
    ),
    DIVERGED,
    Rule(Cause.INTERRUPTED, "was interrupted", types=("KeyboardInterrupt",)),
)

# Read only where no exception explains the failure, and only in the last lines: many tools say these and go on.
LAST_RESORTS = (
    Rule(
        Cause.USER_ERROR,
        "could not open a file",
        (
            "couldn't open file",
            "cannot load image",
            "can't open file",
            "no such file or directory",
            "permission denied",
        ),
        ("Check the path, and the folder that the command runs in.",),
    ),
    Rule(
        Cause.USER_ERROR,
        "was given arguments that it does not accept",
        (": error: unrecognized arguments", ": error: argument ", ": error: the following arguments are required"),
        ("Compare the command with its --help.",),
    ),
)

# Lines that healthy runs print too. They never decide a cause.
HARMLESS = (
    "warning",
    "^warn",
    "^[w",
    " w tensorflow/",
    " w external/",
    " i tensorflow/",
    " i external/",
    "^w0",
    "^w1",
    "^i0",
    "^i1",
    "^info",
    "^hint",
    "^tip",
    "^note",
    "if you ",
    "if error occurs",
    "to avoid",
    "this is not a failure",
    "tcmalloc: large alloc",
    "failed to allocate*from device: cuda_error_out_of_memory",  # TensorFlow then asks for less
    "failed call to cuinit",
    "could not load dynamic library",
    "unable to register cu",
    'oomkilled": false',
)

# Lines by which a program says that it dealt with a failure.
RECOVERED = (
    "retrying",
    "trying again",
    "skipping",
    "falling back",
    "reducing batch",
    "halving",
    "trying batch size",
    "recovered",
    "training complete",
    "training finished",
    "finished training",
)

# Exceptions that mean a mistake in code, even if their message quotes a failure of another kind.
MISTAKES = ("NameError", "AttributeError", "LookupError", "TypeError", "SyntaxError", "ZeroDivisionError")

# Exceptions that only say that another process ended. What that process printed decides.
MESSENGERS = ("CalledProcessError", "ChildFailedError", "ProcessExitedException", "BrokenProcessPool", "SystemExit")

# Exceptions that a NaN loss cannot have brought about.
UNRELATED_TO_NAN = ("NameError", "AttributeError", "TypeError", "KeyError", "FileNotFoundError", "PermissionError")
