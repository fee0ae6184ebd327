//! The driver's return codes. Each name follows `CUDA_ERROR_` in `cuda.h`.

pub type Code = u32;
pub(crate) type Answer<T = ()> = Result<T, Code>;

pub const SUCCESS: Code = 0;

/// Stands for a call that never returns. It blocks once the driver's lock is free for other threads.
pub(crate) const NEVER: Code = Code::MAX;

macro_rules! codes {
    ($($name:ident = $value:literal,)*) => {
        $(pub const $name: Code = $value;)*

        /// The name, ending in a NUL.
        pub(crate) fn name(code: Code) -> Option<&'static str> {
            match code {
                SUCCESS => Some("CUDA_SUCCESS\0"),
                $($name => Some(concat!("CUDA_ERROR_", stringify!($name), "\0")),)*
                _ => None,
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    STUB_LIBRARY = 34,
    CALL_REQUIRES_NEWER_DRIVER = 36,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    DEVICE_NOT_LICENSED = 102,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    ECC_UNCORRECTABLE = 214,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_PTX = 218,
    NVLINK_UNCORRECTABLE = 220,
    JIT_COMPILER_NOT_FOUND = 221,
    UNSUPPORTED_PTX_VERSION = 222,
    JIT_COMPILATION_DISABLED = 223,
    CONTAINED = 226,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_OUT_OF_RESOURCES = 701,
    LAUNCH_TIMEOUT = 702,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    PEER_ACCESS_NOT_ENABLED = 705,
    CONTEXT_IS_DESTROYED = 709,
    TOO_MANY_PEERS = 711,
    HARDWARE_STACK_ERROR = 714,
    ILLEGAL_INSTRUCTION = 715,
    MISALIGNED_ADDRESS = 716,
    INVALID_ADDRESS_SPACE = 717,
    INVALID_PC = 718,
    LAUNCH_FAILED = 719,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803,
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804,
    FABRIC_NOT_READY = 919,
    UNKNOWN = 999,
}

pub(crate) fn require(condition: bool, otherwise: Code) -> Answer {
    if condition { Ok(()) } else { Err(otherwise) }
}
