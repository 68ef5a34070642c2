//! Makes the embedded ClickHouse replicate. This is for tests only.
//!
//! The library holds all of the server's replication code, but its command line never starts it. Three
//! things are missing: an address at which other replicas fetch parts, a listener for those fetches, and
//! the worker that runs `ON CLUSTER`. The library exports none of the functions concerned, so they are
//! found by their offsets and redirected in this process's memory. The file on disk is not changed.
//!
//! The offsets hold for one build, whose id is checked. A `clickhouse` server on PATH needs none of this.

use std::ffi::{c_int, c_void};
use std::ptr::{copy_nonoverlapping, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

const BUILD_ID: (usize, [u8; 8]) = (0x2b8, [0xd3, 0xd8, 0xf5, 0x51, 0x75, 0x77, 0xad, 0x52]);
/// `Context::getInterserverCredentials`, `getInterserverIOAddress` and `getInterserverScheme`.
const GET_CREDENTIALS: usize = 0x1417_c940;
const GET_ADDRESS: usize = 0x1417_c9c0;
const GET_SCHEME: usize = 0x1417_cac0;
/// `createHandlerFactory`, and the instruction that calls it as a listener starts.
const HANDLER_FACTORY: usize = 0x1839_5cc0;
const HANDLER_FACTORY_CALL: usize = 0x0f11_7ff6;
/// `DDLWorker`'s constructor and `startup`, and its place in the context's shared part.
const DDL_WORKER_NEW: usize = 0x1424_3400;
const DDL_WORKER_STARTUP: usize = 0x1424_5300;
const DDL_WORKER_IN_SHARED: usize = 0xd80;
const GLOBAL_CONTEXT: usize = 0x21c1_b568;
const SERVER_UUID: usize = 0x228a_3a48;
/// The thread pool in which a Replicated database creates tables, and its `initialize`.
const CREATE_TABLES_POOL: usize = 0x0f1c_e5c0;
const POOL_INITIALIZE: usize = 0x0f1c_d280;
/// The catalog, and its flag that lets Replicated databases run their queues.
const CATALOG: usize = 0x228a_be00;
const REPLICATED_DDL_IN_CATALOG: usize = 0x910;
/// `Poco::ErrorHandler::handle`. A server logs a connection that its peer has reset; the embedded build would abort.
const HANDLE_ERROR: usize = 0x1c8f_99c0;
const RETURN: [u8; 1] = [0xc3];

/// Parts are fetched at this address, on the number of the HTTP port. It is the config's second `listen_host`.
const FETCH_HOST: &str = "127.0.0.2";

static BASE_AND_PORT: OnceLock<(usize, u16)> = OnceLock::new();

unsafe extern "C" {
    fn mprotect(start: *mut c_void, length: usize, protection: c_int) -> c_int;
    fn dladdr(address: *const c_void, found: *mut [usize; 4]) -> c_int;
}

type Object = *mut c_void;

/// libc++'s `std::string`, in its alternate layout.
#[repr(C)]
struct Text([usize; 3]);

impl Text {
    /// A long one is only ever lent, and never freed.
    fn new(text: &'static str) -> Self {
        if text.len() > 22 {
            return Self([text.as_ptr() as usize, text.len(), (text.len() + 1) | 1 << 63]);
        }
        let mut bytes = [0; 24];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        bytes[23] = text.len() as u8;
        Self(std::array::from_fn(|word| usize::from_le_bytes(bytes[8 * word..][..8].try_into().unwrap())))
    }
}

/// `std::shared_ptr`, which this build passes in registers.
#[repr(C)]
#[derive(Clone, Copy)]
struct Shared {
    object: Object,
    counts: *mut i64,
}

fn at(offset: usize) -> *mut u8 {
    (BASE_AND_PORT.get().unwrap().0 + offset) as *mut u8
}

unsafe fn function<F>(offset: usize) -> F {
    unsafe { std::mem::transmute_copy(&at(offset)) }
}

unsafe fn overwrite(offset: usize, code: &[u8]) {
    let pages = (at(offset) as usize & !4095) as Object;
    unsafe {
        assert_eq!(mprotect(pages, 8192, 7), 0, "cannot make the library's code writable");
        copy_nonoverlapping(code.as_ptr(), at(offset), code.len());
        mprotect(pages, 8192, 5);
    }
}

unsafe fn redirect(offset: usize, to: *const ()) {
    const JUMP_TO_WHAT_FOLLOWS: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
    unsafe { overwrite(offset, &[&JUMP_TO_WHAT_FOLLOWS[..], &(to as usize).to_le_bytes()].concat()) }
}

/// A server's default: a list of one user, whose name and password are empty.
extern "C" fn credentials() -> Shared {
    static OBJECT: OnceLock<[usize; 64]> = OnceLock::new();
    static USER: [usize; 6] = [0; 6];
    let object = OBJECT.get_or_init(|| {
        let (mut object, users) = ([0; 64], USER.as_ptr_range());
        object[6..9].copy_from_slice(&[users.start as usize, users.end as usize, users.end as usize]);
        object
    });
    Shared { object: object.as_ptr() as Object, counts: null_mut() }
}

extern "C" fn scheme() -> Text {
    Text::new("http")
}

#[repr(C)]
struct Address(Text, u16);

extern "C" fn address() -> Address {
    Address(Text::new(FETCH_HOST), BASE_AND_PORT.get().unwrap().1)
}

type HandlerFactory = unsafe extern "C" fn(Object, Object, Object, &Text, Object) -> Shared;

/// Called once for each `listen_host`. The second listener gets the handler for fetches.
unsafe extern "C" fn handlers(
    server: Object,
    config: Object,
    metrics: Object,
    name: &Text,
    key: Object,
) -> Shared {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let (for_fetches, is_second) =
        (Text::new("InterserverIOHTTPHandler-factory"), CALLS.fetch_add(1, Ordering::SeqCst) == 1);
    unsafe {
        if is_second {
            start_ddl_worker(config);
        }
        function::<HandlerFactory>(HANDLER_FACTORY)(
            server,
            config,
            metrics,
            if is_second { &for_fetches } else { name },
            key,
        )
    }
}

unsafe fn start_ddl_worker(config: Object) {
    type New = unsafe extern "C" fn(
        Object,
        c_int,
        &Text,
        &Text,
        Shared,
        Object,
        &Text,
        &Text,
        &Text,
        Object,
        Object,
    );
    let [queue, replicas, section, keeper, logger] = [
        "/clickhouse/task_queue/ddl",
        "/clickhouse/task_queue/replicas",
        "distributed_ddl",
        "default",
        "DDLWorker",
    ]
    .map(Text::new);
    let worker = vec![0_u128; 256].leak().as_mut_ptr() as Object;
    unsafe {
        let context = *at(GLOBAL_CONTEXT).cast::<Shared>();
        // The constructor takes one reference over.
        AtomicI64::from_ptr(context.counts.add(1)).fetch_add(1, Ordering::SeqCst);
        function::<New>(DDL_WORKER_NEW)(
            worker,
            1,
            &queue,
            &replicas,
            context,
            config,
            &section,
            &keeper,
            &logger,
            null_mut(),
            null_mut(),
        );
        *(*context.object.cast::<*mut u8>()).add(DDL_WORKER_IN_SHARED).cast() = worker;
        let pool = function::<unsafe extern "C" fn() -> Object>(CREATE_TABLES_POOL)();
        function::<unsafe extern "C" fn(Object, usize, usize, usize)>(POOL_INITIALIZE)(pool, 2, 0, 2);
        *(*at(CATALOG).cast::<*mut u8>()).add(REPLICATED_DDL_IN_CATALOG) = 1;
        function::<unsafe extern "C" fn(Object)>(DDL_WORKER_STARTUP)(worker);
    }
}

/// # Safety
///
/// `symbol` must lie in libchdb, which must not be running yet.
pub unsafe fn enable(symbol: *const c_void, http_port: u16) {
    let mut found = [0; 4];
    unsafe {
        dladdr(symbol, &mut found);
        BASE_AND_PORT.set((found[1], http_port)).unwrap();
        assert!(
            *at(BUILD_ID.0).cast::<[u8; 8]>() == BUILD_ID.1,
            "this build of libchdb cannot replicate: put clickhouse on PATH"
        );
        overwrite(HANDLE_ERROR, &RETURN);
        redirect(GET_CREDENTIALS, credentials as _);
        redirect(GET_ADDRESS, address as _);
        redirect(GET_SCHEME, scheme as _);
        // A call reaches only nearby code, so it goes through the unused rest of a redirected function.
        let stepping_stone = GET_ADDRESS + 16;
        redirect(stepping_stone, handlers as _);
        overwrite(
            HANDLER_FACTORY_CALL + 1,
            &((stepping_stone - (HANDLER_FACTORY_CALL + 5)) as u32).to_le_bytes(),
        );
        // The embedded build has no uuid of its own.
        let port = u64::from(http_port);
        *at(SERVER_UUID).cast::<[u64; 2]>() = [0x4000 | port << 32, 1 << 63 | port];
    }
}
