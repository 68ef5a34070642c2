//! Errors as operators read them: one line of cause, and a hint that names the way out.

use std::fmt;

#[derive(Debug, Clone)]
pub struct Problem {
    pub cause: String,
    pub hint: String,
    pub kind: ProblemKind,
}

/// What code may need to know of a problem, so that none has to read its words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProblemKind {
    Other,
    /// A cast's guard has stopped a value.
    Value,
    /// Something else is wrong with certain rows, so that other tenants' rows may be fine.
    Rows,
    /// The loaded rows do not have the source's count, or its checksum.
    Unequal,
    /// What was read cannot be shown to be one moment of the source. Another read may be.
    Moved,
    /// After publishing, the target does not hold what it should.
    Miscount,
    /// The target was altered just as it was swapped.
    Altered,
    /// MySQL does not show a database or a table, which a missing SELECT would explain too.
    NotShown,
    /// The MySQL user may not read the binlog.
    BinlogGrant,
    /// A server answered with a certificate that we do not trust.
    Certificate,
}

pub fn kind_of(error: &anyhow::Error) -> Option<ProblemKind> {
    error.downcast_ref::<Problem>().map(|problem| problem.kind)
}

impl Problem {
    pub fn new(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { cause: cause.into(), hint: hint.into(), kind: ProblemKind::Other }
    }

    pub fn of_kind(self, kind: ProblemKind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Problem {}

pub fn problem(cause: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    Problem::new(cause, hint).into()
}

/// See [`ProblemKind::Moved`].
pub fn moved(cause: impl Into<String>) -> anyhow::Error {
    Problem::new(cause, "run the same command again").of_kind(ProblemKind::Moved).into()
}

/// A connection that dropped or fell silent. The statement may or may not have run.
#[derive(Debug)]
pub struct Lost(pub String);

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Lost {}

pub fn is_lost(error: &anyhow::Error) -> bool {
    error.is::<Lost>()
}

/// An error that a server sent, with the server's own code.
#[derive(Debug)]
pub struct Rejected {
    pub server: &'static str,
    pub code: u32,
    pub message: String,
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} error {}: {}", self.server, self.code, self.message)
    }
}

impl std::error::Error for Rejected {}

pub fn server_code(error: &anyhow::Error) -> Option<u32> {
    error.downcast_ref::<Rejected>().map(|rejected| rejected.code)
}

/// The way out of an error, whether or not the code that raised it named one.
pub fn hint_of(error: &anyhow::Error) -> String {
    match error.downcast_ref::<Problem>() {
        Some(problem) => problem.hint.clone(),
        None if is_lost(error) => {
            "check that the server and any tunnel are up, then run the same command again".into()
        }
        None => "`clickferry doctor` checks connections, grants and versions".into(),
    }
}

/// The known name that is most like this one, and whether it is like it enough to be meant.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<(&'a str, bool)> {
    let likeness =
        |other: &str| strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase());
    let best = known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some((best, likeness(best) >= 0.5))
}

/// A hint for a mistyped name: the closest known one, or else what there is.
pub fn nearest_hint<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 12;
    let known: Vec<&str> = known.into_iter().collect();
    match nearest(name, known.iter().copied()) {
        None => "there are none".into(),
        Some((best, true)) => format!("did you mean `{best}`?"),
        Some(_) if known.len() <= LISTED => format!("choose from: {}", known.join(", ")),
        Some((best, _)) => format!("the nearest of {} is `{best}`", known.len()),
    }
}

/// Whether two names are a slip of the hand apart. Numbered names, such as `line1` and `line2`, are not.
pub fn is_near(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(str::to_lowercase);
    let letters = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
    let slips = match a.len().max(b.len()) {
        ..3 => 0,
        3..8 => 1,
        _ => 2,
    };
    a == b || (letters(&a) != letters(&b) && strsim::damerau_levenshtein(&a, &b) <= slips)
}
