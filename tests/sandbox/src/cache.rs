//! The folder in which servers and tools are installed once, and the search for installers.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::{Process, run, write};

/// Where the sandbox installs things. Deleting it is safe when no test is running.
pub fn cache_folder() -> PathBuf {
    let folder = env::var_os("CLICKFERRY_SANDBOX_CACHE")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache/clickferry-sandbox")))
        .expect("no home folder: set CLICKFERRY_SANDBOX_CACHE");
    std::path::absolute(folder).expect("CLICKFERRY_SANDBOX_CACHE is no usable path")
}

/// A Python interpreter whose virtual environment holds these pip packages, separated by spaces,
/// without their dependencies.
pub fn python_with(requirement: &str) -> PathBuf {
    let name = format!("python-{}", requirement.replace("==", "-").replace(' ', "-"));
    let folder = once(&name, |folder| {
        let python = installer(&["python3"], requirement);
        run(Command::new(python).args(["-m", "venv"]).arg(folder));
        run(Command::new(folder.join("bin/python"))
            .args(["-m", "pip", "install", "--no-deps"])
            .args(requirement.split(' ')));
    });
    folder.join("bin/python")
}

/// The prefix of an environment that holds these packages from conda-forge.
pub(crate) fn conda_environment(name: &str, packages: &[&str]) -> PathBuf {
    once(name, |folder| {
        run(Command::new(installer(&["micromamba", "mamba", "conda"], name))
            .env("MAMBA_ROOT_PREFIX", cache_folder().join("mamba"))
            .args(["create", "--yes", "--quiet", "--prefix"])
            .arg(folder)
            .args(["--override-channels", "--channel", "conda-forge"])
            .args(packages));
    })
}

/// A folder with the files of these Debian packages, separated by spaces. Unpacking needs no root, and puts nothing on PATH.
pub(crate) fn debian_packages(name: &str, packages: &str) -> PathBuf {
    once(name, |folder| {
        let download = Process::new();
        download.run(Command::new(installer(&["apt-get"], name)).arg("download").args(packages.split(' ')));
        let files = fs::read_dir(download.folder()).expect("the download folder");
        for file in files.flatten().map(|entry| entry.path()) {
            if file.extension().is_some_and(|extension| extension == "deb") {
                run(Command::new("dpkg").arg("-x").args([&file, folder]));
            }
        }
    })
}

/// The cache entry of that name. If it is missing, `create` makes it, at a path that does not
/// exist yet, while other threads and processes wait.
pub(crate) fn once(name: &str, create: impl FnOnce(&Path)) -> PathBuf {
    let cache = cache_folder();
    let folder = cache.join(name);
    // Environments cannot be moved into place, so a marker tells whole from interrupted.
    let marker = folder.join(".complete");
    if marker.exists() {
        return folder;
    }
    let _lock = fs::create_dir_all(&cache)
        .and_then(|()| File::create(cache.join(format!("{name}.lock"))))
        .and_then(|file| file.lock().map(|()| file))
        .unwrap_or_else(|error| {
            panic!(
                "cannot write to {}: {error}. Set CLICKFERRY_SANDBOX_CACHE to another folder",
                cache.display()
            )
        });
    if !marker.exists() {
        // Not eprintln!, which the test harness would hide during a long download.
        let _ = writeln!(io::stderr(), "sandbox: preparing {name} (first use only)");
        let _ = fs::remove_dir_all(&folder);
        create(&folder);
        write(&marker, "");
    }
    folder
}

/// Names a cache entry after its inputs, so that changing them makes a new one.
pub(crate) fn fingerprint(inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

pub(crate) fn on_path(programs: &[&str]) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    programs.iter().find_map(|program| {
        env::split_paths(&path).map(|folder| folder.join(program)).find(|candidate| candidate.is_file())
    })
}

pub(crate) fn installer(programs: &[&str], purpose: &str) -> PathBuf {
    on_path(programs)
        .unwrap_or_else(|| panic!("the sandbox needs {} on PATH to install {purpose}", programs.join(" or ")))
}
