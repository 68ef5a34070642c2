//! Runs libchdb's command line: `libchdb-host LIBRARY ARGUMENT...`.
//!
//! The engine is a process-wide singleton that tests must be able to kill, so it gets a process of
//! its own. The sandbox compiles this file with plain `rustc`, hence no dependencies.
//! With its HTTP port in `REPLICA_PORT`, it can be a node of a cluster.

mod replication;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::process::ExitCode;

const RTLD_NOW: c_int = 2;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlerror() -> *const c_char;
}

type QueryCmdline = unsafe extern "C" fn(c_int, *const *const c_char) -> *mut c_void;
type ResultError = unsafe extern "C" fn(*mut c_void) -> *const c_char;

fn main() -> ExitCode {
    let arguments: Vec<CString> = std::env::args()
        .skip(1)
        .map(|argument| CString::new(argument).expect("arguments hold no NUL"))
        .collect();
    let (library, arguments) = arguments.split_first().expect("the library's path");
    let mut argv = vec![c"clickhouse".as_ptr()];
    argv.extend(arguments.iter().map(|argument| argument.as_ptr()));

    // SAFETY: the two signatures are those of chdb.h, and every string outlives the calls.
    unsafe {
        let library = loaded(dlopen(library.as_ptr(), RTLD_NOW));
        let query: QueryCmdline = std::mem::transmute(loaded(dlsym(library, c"chdb_query_cmdline".as_ptr())));
        let error_of: ResultError =
            std::mem::transmute(loaded(dlsym(library, c"chdb_result_error".as_ptr())));
        if let Ok(port) = std::env::var("REPLICA_PORT") {
            replication::enable(query as _, port.parse().expect("a port"));
        }
        let error = error_of(query(argv.len() as c_int, argv.as_ptr()));
        if error.is_null() || *error == 0 {
            return ExitCode::SUCCESS;
        }
        eprintln!("{}", CStr::from_ptr(error).to_string_lossy());
    }
    ExitCode::FAILURE
}

fn loaded(pointer: *mut c_void) -> *mut c_void {
    // SAFETY: after a failed dlopen or dlsym, dlerror returns a string.
    assert!(!pointer.is_null(), "{:?}", unsafe { CStr::from_ptr(dlerror()) });
    pointer
}
