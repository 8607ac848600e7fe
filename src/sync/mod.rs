//! Locks, a condition variable and a semaphore whose waits obey the current scope.
//!
//! They have the shapes of parking_lot's: `new` is `const`, and a panic poisons nothing. The
//! difference is that each call that can wait returns a `Result`.
//!
//! - A wait ends as soon as the scope stops. It does not poll.
//! - In a scope that has already stopped, such a call fails even if it would not have had to wait.
//!   Use [`shield`](crate::shield) for clean-up, or a `try_` method, which ignores the scope.
//! - A wait that fails has had no effect: it has taken no lock, permit or notification.
//! - A stop takes nothing away. A guard or permit is yours until you drop it.
//!
//! ```
//! use hardstop::{Error, sync::Mutex, with_timeout};
//! use std::time::Duration;
//!
//! static VISITS: Mutex<u64> = Mutex::new(0);
//!
//! let visit = || VISITS.lock().map(|mut visits| *visits += 1);
//! visit()?;
//!
//! let _held = VISITS.lock()?;
//! let result = with_timeout(Duration::from_millis(10), visit);
//! assert!(matches!(result, Err(Error::Timeout(_))));
//! # Ok::<(), Error>(())
//! ```

/// Defines a `const fn`, except under loom, whose types can only be made inside a model.
macro_rules! const_unless_loom {
    ($(#[$meta:meta])* $visibility:vis fn $($rest:tt)*) => {
        #[cfg(not(hardstop_loom))]
        $(#[$meta])*
        $visibility const fn $($rest)*

        #[cfg(hardstop_loom)]
        $(#[$meta])*
        $visibility fn $($rest)*
    };
}

mod condvar;
mod lock;
mod mutex;
mod queue;
mod rwlock;
mod semaphore;

pub use condvar::Condvar;
pub use mutex::{Mutex, MutexGuard};
pub use rwlock::{RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use semaphore::{OwnedPermit, Permit, Semaphore};
