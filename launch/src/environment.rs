//! Tells from environment variables what started this process.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::str::FromStr;
use std::time::Duration;

use crate::backend::{DEFAULT_TIMEOUT, Place};
use crate::error::{Error, Result};

/// The variables that hold a rank and a size.
struct Numbering {
    rank: &'static str,
    size: &'static str,
}

const OURS: Numbering = Numbering {
    rank: "TAUTLINE_RANK",
    size: "TAUTLINE_SIZE",
};
const OPEN_MPI: Numbering = Numbering {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
};
const PMI: Numbering = Numbering {
    rank: "PMI_RANK",
    size: "PMI_SIZE",
};
const FLUX: Numbering = Numbering {
    rank: "FLUX_TASK_RANK",
    size: "FLUX_JOB_SIZE",
};
/// Only `srun` sets this size; `SLURM_NTASKS` is also set in a batch script, which is no rank.
const SRUN: Numbering = Numbering {
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
};

#[derive(Debug, PartialEq)]
pub(super) enum Launcher {
    Rendezvous {
        address: String,
        place: Place,
        token: Option<String>,
    },
    Pmi {
        descriptor: RawFd,
        place: Place,
    },
    #[cfg(feature = "pmix")]
    Pmix {
        /// The files to try, in order.
        libraries: Vec<std::path::PathBuf>,
    },
}

impl Launcher {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Rendezvous { .. } => "rendezvous",
            Self::Pmi { .. } => "PMI",
            #[cfg(feature = "pmix")]
            Self::Pmix { .. } => "PMIx",
        }
    }
}

/// The launcher, if there is one, and the timeout for each step.
pub(super) fn read(
    lookup: impl Fn(&str) -> Option<OsString>,
) -> Result<Option<(Launcher, Duration)>> {
    let variables = Variables(lookup);
    variables
        .launcher()?
        .map(|launcher| Ok((launcher, variables.timeout()?)))
        .transpose()
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<OsString>> Variables<F> {
    fn launcher(&self) -> Result<Option<Launcher>> {
        if let Some(address) = self.text("TAUTLINE_RENDEZVOUS")? {
            let numbering = [&OURS, &OPEN_MPI, &PMI, &FLUX, &SRUN]
                .into_iter()
                .find(|numbering| self.has(numbering.size) || self.has(OURS.rank))
                .unwrap_or(&OURS);
            return Ok(Some(Launcher::Rendezvous {
                address,
                place: self.place(numbering)?,
                token: self.text("TAUTLINE_RENDEZVOUS_TOKEN")?,
            }));
        }
        if let Some(name) = [OURS.rank, OURS.size].into_iter().find(|n| self.has(n)) {
            return Err(Error::Invalid(format!(
                "{name} is set without TAUTLINE_RENDEZVOUS: set that to rank 0's HOST:PORT"
            )));
        }
        // Under an srun step, mpirun and mpiexec pass on the step's interface beside their own.
        if self.has("PMIX_RANK") && (self.has(OPEN_MPI.size) || !self.has("PMI_FD")) {
            return self.pmix().map(Some);
        }
        if self.has("PMI_FD") {
            return Ok(Some(Launcher::Pmi {
                descriptor: self.number("PMI_FD")?,
                place: self.place(&PMI)?,
            }));
        }
        let (launcher, remedy) = if self.has("PMI_PORT") {
            ("mpiexec offers PMI only on a port", "drop its -pmi-port")
        } else if self.has_several(&OPEN_MPI) {
            ("mpirun offers no PMIx", "use Open MPI 4 or later")
        } else if self.has_several(&FLUX) {
            (
                "Flux started several tasks without its PMI",
                "add -o pmi=simple",
            )
        } else if self.has_several(&SRUN) {
            // Its default on a Cray sets PMI's and PALS's variables too.
            (
                "srun started several tasks without PMI",
                "run srun --mpi=pmi2 or --mpi=pmix",
            )
        } else if self.is_among_pals_ranks() {
            ("PALS offers only Cray's own PMI", "run mpiexec --pmi=pmix")
        } else if self.has_several(&PMI) {
            ("the launcher set PMI_SIZE but no PMI_FD", "turn on its PMI")
        } else {
            return Ok(None);
        };
        Err(no_interface(launcher, remedy))
    }

    /// After the loader's own search, looks beside each folder of programs, because an Open MPI
    /// in a prefix of its own is often on `PATH` while its libraries are on no path.
    #[cfg(feature = "pmix")]
    fn pmix(&self) -> Result<Launcher> {
        const NAME: &str = "libpmix.so.2";
        let libraries = match self.text("TAUTLINE_PMIX_LIBRARY")? {
            Some(file) => vec![file.into()],
            None => {
                let path = (self.0)("PATH").unwrap_or_default();
                let beside = std::env::split_paths(&path)
                    .filter(|folder| folder.is_absolute())
                    .flat_map(|folder| {
                        ["lib", "lib64"].map(|lib| folder.with_file_name(lib).join(NAME))
                    });
                std::iter::once(NAME.into()).chain(beside).collect()
            }
        };
        Ok(Launcher::Pmix { libraries })
    }

    #[cfg(not(feature = "pmix"))]
    fn pmix(&self) -> Result<Launcher> {
        Err(no_interface(
            "the launcher offers PMIx, which this build lacks",
            "turn on tautline's feature `pmix`",
        ))
    }

    fn timeout(&self) -> Result<Duration> {
        const NAME: &str = "TAUTLINE_LAUNCH_TIMEOUT";
        let Some(text) = self.text(NAME)? else {
            return Ok(DEFAULT_TIMEOUT);
        };
        let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0);
        seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "{NAME} is {text:?}, but must be a number of seconds above 0"
                ))
            })
    }

    fn place(&self, numbering: &Numbering) -> Result<Place> {
        let Numbering { rank, size } = numbering;
        Place::new(self.number(rank)?, self.number(size)?)
            .map_err(|error| Error::Invalid(format!("{rank} and {size}: {error}")))
    }

    fn has_several(&self, numbering: &Numbering) -> bool {
        self.number(numbering.size).is_ok_and(|size: u64| size > 1)
    }

    /// PALS has no variable of its own for the job's size.
    fn is_among_pals_ranks(&self) -> bool {
        let exceeds = |name, most| self.number(name).is_ok_and(|value: u64| value > most);
        self.has("PALS_RANKID")
            && (exceeds("PALS_RANKID", 0)
                || exceeds("PALS_LOCAL_SIZE", 1)
                || self.has_several(&PMI))
    }

    fn has(&self, name: &str) -> bool {
        self.text(name) != Ok(None)
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<T> {
        let text = self
            .text(name)?
            .ok_or_else(|| Error::Invalid(format!("{name} must be set to join the job")))?;
        text.parse().map_err(|_| {
            Error::Invalid(format!(
                "{name} is {text:?}, but must be a whole number from 0"
            ))
        })
    }

    /// An empty variable counts as unset.
    fn text(&self, name: &str) -> Result<Option<String>> {
        let value = (self.0)(name).unwrap_or_default();
        let text = value
            .to_str()
            .ok_or_else(|| Error::Invalid(format!("{name} is not UTF-8 text")))?;
        Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty()))
    }
}

fn no_interface(cause: &str, remedy: &str) -> Error {
    Error::NoInterface(format!(
        "the ranks cannot find each other, because {cause}: \
         {remedy}, or set TAUTLINE_RENDEZVOUS to a HOST:PORT on rank 0's host"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `NAME=value` pairs that are separated by commas.
    fn detect(variables: &str) -> Result<Option<(Launcher, Duration)>> {
        read(|name| {
            let mut pairs = variables.split(',').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    fn launcher(variables: &str) -> Launcher {
        detect(variables).unwrap().unwrap().0
    }

    const PLACE: Place = Place { rank: 1, size: 3 };

    #[test]
    fn processes_that_are_not_ranks_have_no_job() {
        for variables in [
            "",
            "TAUTLINE_RENDEZVOUS=,PMI_FD= ",
            "TAUTLINE_LAUNCH_TIMEOUT=soon",
            "SLURM_PROCID=0,SLURM_NTASKS=4",
            "PALS_RANKID=0,FLUX_TASK_RANK=0,FLUX_JOB_SIZE=1",
            "PALS_RANKID=0",
            "SLURM_PROCID=0,SLURM_NTASKS=4,SLURM_STEP_NUM_TASKS=1",
        ] {
            assert_eq!(detect(variables), Ok(None), "{variables}");
        }
    }

    #[test]
    fn a_rendezvous_beats_the_launcher_and_borrows_its_numbering() {
        for numbering in [
            "TAUTLINE_RANK= 1,TAUTLINE_SIZE=3\r,PMI_FD=5,PMI_RANK=0,PMI_SIZE=9",
            "SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=3",
            "FLUX_TASK_RANK=1,FLUX_JOB_SIZE=3,SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=2",
            "PMI_RANK=1,PMI_SIZE=3,SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=2",
            "OMPI_COMM_WORLD_RANK=1,OMPI_COMM_WORLD_SIZE=3,PMIX_RANK=1",
        ] {
            let expected = Launcher::Rendezvous {
                address: "head:7000".into(),
                place: PLACE,
                token: Some("open sesame".into()),
            };
            let ours = "TAUTLINE_RENDEZVOUS=head:7000\r,TAUTLINE_RENDEZVOUS_TOKEN=open sesame\n";
            assert_eq!(launcher(&format!("{ours},{numbering}")), expected);
        }
    }

    #[test]
    fn mpiexec_beats_the_step_around_it() {
        let found = detect("PMI_FD=6,PMI_RANK=1,PMI_SIZE=3,PMIX_RANK=0,TAUTLINE_LAUNCH_TIMEOUT=.5");
        let expected = Launcher::Pmi {
            descriptor: 6,
            place: PLACE,
        };
        assert_eq!(found, Ok(Some((expected, Duration::from_millis(500)))));
    }

    #[cfg(feature = "pmix")]
    #[test]
    fn mpirun_beats_the_step_around_it_and_finds_its_library() {
        let mpirun = "PMI_FD=6,PMIX_RANK=1,OMPI_COMM_WORLD_SIZE=3,PATH=/opt/mpi/bin/:bin:";
        let libraries = ["", "/opt/mpi/lib/", "/opt/mpi/lib64/"]
            .map(|at| format!("{at}libpmix.so.2").into())
            .into();
        assert_eq!(launcher(mpirun), Launcher::Pmix { libraries });
        let libraries = vec!["/x.so".into()];
        let chosen = launcher(&format!("{mpirun},TAUTLINE_PMIX_LIBRARY=/x.so"));
        assert_eq!(chosen, Launcher::Pmix { libraries });
    }

    #[test]
    fn mistakes_name_their_cause() {
        let at = "TAUTLINE_RENDEZVOUS=h:1";
        for (variables, expected) in [
            ("SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=2", "--mpi=pmi2"),
            (
                "PMI_SIZE=2,PALS_RANKID=1,SLURM_STEP_NUM_TASKS=2",
                "--mpi=pmi2",
            ),
            (
                "PALS_RANKID=1,FLUX_TASK_RANK=1,FLUX_JOB_SIZE=2",
                "pmi=simple",
            ),
            ("PALS_RANKID=1", "--pmi=pmix"),
            ("PMI_PORT=h:1,PMI_ID=0", "-pmi-port"),
            ("PMI_RANK=0,PMI_SIZE=2", "no PMI_FD"),
            ("OMPI_COMM_WORLD_SIZE=2", "no PMIx"),
            ("PMI_FD=five", "PMI_FD is \"five\""),
            ("TAUTLINE_RANK=0", "without TAUTLINE_RENDEZVOUS"),
            (at, "TAUTLINE_RANK must be set"),
            (
                &format!("{at},TAUTLINE_RANK=0,PMI_RANK=0,PMI_SIZE=2"),
                "TAUTLINE_SIZE must be set",
            ),
            (
                &format!("{at},TAUTLINE_RANK=2,TAUTLINE_SIZE=2"),
                "from 0 to 1",
            ),
            (&format!("{at},TAUTLINE_RANK=0,TAUTLINE_SIZE=0"), "not 0"),
            (
                &format!("{at},TAUTLINE_RANK=0,TAUTLINE_SIZE=1,TAUTLINE_LAUNCH_TIMEOUT=1e99"),
                "seconds",
            ),
        ] {
            let error = detect(variables).unwrap_err().to_string();
            assert!(error.contains(expected), "{variables}: {error}");
        }
    }
}
