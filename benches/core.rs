//! The core's hot paths, for spotting a regression: `cargo bench`. Comparisons are in `peers/`.

use std::hint::black_box;
use std::time::Duration;

use criterion::Criterion;
use hardstop::{Pool, Token, check, remaining, shield, with_timeout};

const FAR: Duration = Duration::from_secs(3600);

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    scopes(&mut criterion);
    tokens(&mut criterion);
    helpers(&mut criterion);
    #[cfg(unix)]
    streams(&mut criterion);
    criterion.final_summary();
}

fn time<T>(criterion: &mut Criterion, name: &str, mut work: impl FnMut() -> T) {
    criterion.bench_function(name, |bencher| bencher.iter(&mut work));
}

fn scopes(criterion: &mut Criterion) {
    time(criterion, "with_timeout", || {
        with_timeout(black_box(FAR), || ())
    });
    with_timeout(FAR, || {
        time(criterion, "check", || check().is_ok());
        time(criterion, "remaining", remaining);
        time(criterion, "shield", || shield(|| ()));
        time(criterion, "Token::inherit", Token::inherit);
    });
}

fn tokens(criterion: &mut Criterion) {
    let root = Token::root();
    time(criterion, "Token::check", || root.check().is_ok());
    time(criterion, "Token::child", || root.child());
    time(criterion, "Token::child_with_timeout", || {
        root.child_with_timeout(FAR)
    });
    time(criterion, "Token::run", || root.run(|| ()));
    time(criterion, "Token::cancel", || root.child().cancel());
}

fn helpers(criterion: &mut Criterion) {
    let pool = Pool::new(1);
    time(criterion, "Pool::call", || pool.call(FAR, || ()).unwrap());
    time(criterion, "Pool::call_keyed", || {
        pool.call_keyed("key", FAR, || ()).unwrap()
    });
    time(criterion, "Pool::spawn", || {
        pool.spawn(|| ()).unwrap().join()
    });
}

#[cfg(unix)]
fn streams(criterion: &mut Criterion) {
    use std::io::{Read, Write};

    let (mut near, mut far) = hardstop::net::UnixStream::pair().unwrap();
    with_timeout(FAR, || {
        time(criterion, "UnixStream write and read", || {
            near.write_all(&[0; 64]).unwrap();
            far.read_exact(&mut [0; 64]).unwrap();
        });
    });
}
