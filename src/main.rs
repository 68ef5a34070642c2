//! The `clickferry` command.

// The MySQL driver allocates for every row.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    clickferry::run()
}
