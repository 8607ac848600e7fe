//! The blocking layer, beside the plain calls that it wraps.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::sync::mpsc;

use hardstop::io::Stoppable;
use hardstop::{Error, channel, interrupt_with, thread, with_timeout};

use crate::measure::{FAR, nanos_per};
use crate::report::{Group, Target, compare, metric, versioned};

pub(crate) const GROUPS: &[Group] = &[
    ("blocking-channel", channels),
    ("blocking-pipe", pipes),
    ("blocking-threads", sub_tasks),
];

fn channels() {
    const MESSAGES: usize = 100_000;
    fn run(send: impl Fn(usize), receive: impl Fn() -> usize) -> f64 {
        (0..MESSAGES).for_each(send);
        with_timeout(FAR, || nanos_per(MESSAGES, || _ = black_box(receive())))
    }
    let row = |work| metric(work, "ns", Target::Within(1.5));

    let (sender, receiver) = crossbeam_channel::unbounded();
    let send = |number| sender.send(number).unwrap();
    compare(
        row("A ready `channel::recv`, crossbeam"),
        &(versioned("crossbeam-channel") + ", plain `recv`"),
        41,
        || run(send, || channel::recv(&receiver).unwrap()),
        || run(send, || receiver.recv().unwrap()),
    );

    let (sender, receiver) = mpsc::channel();
    let send = |number| sender.send(number).unwrap();
    compare(
        row("A ready `channel::recv`, std"),
        "std, plain `recv`",
        41,
        || run(send, || channel::recv(&receiver).unwrap()),
        || run(send, || receiver.recv().unwrap()),
    );
}

fn pipes() {
    /// Fits in a pipe.
    const FILL: usize = 32 << 10;
    fn run(mut reader: impl Read, mut writer: impl Write, size: usize) -> f64 {
        let mut buffer = vec![0; size];
        let round = |_| {
            writer.write_all(&[0; FILL]).unwrap();
            nanos_per(FILL / size, || reader.read_exact(&mut buffer).unwrap())
        };
        with_timeout(FAR, || (0..50).map(round).sum::<f64>() / 50.0)
    }
    let (reader, writer) = io::pipe().unwrap();
    let stoppable = Stoppable::new(&reader);
    for size in [64, 4096] {
        compare(
            metric(
                &format!("A ready {size}-byte pipe read"),
                "ns",
                Target::Within(1.5),
            ),
            "std, plain `read`",
            41,
            || run(&stoppable, &writer, size),
            || run(&reader, &writer, size),
        );
    }
}

fn sub_tasks() {
    let per_item = |items: usize| {
        let map = || thread::try_map(0..items, 4, |item| Ok::<_, Error>(black_box(item)));
        let call = || assert_eq!(with_timeout(FAR, map).unwrap().len(), items);
        nanos_per(1, call) / items as f64
    };
    compare(
        metric(
            "`try_map` on 4 threads, per item of 1,000,000",
            "ns",
            Target::Within(1.5),
        ),
        "the same, per item of 100,000",
        11,
        || per_item(1_000_000),
        || per_item(100_000),
    );

    let guarded = || interrupt_with(|| (), || black_box(())).unwrap();
    let spawned = || std::thread::spawn(|| ()).join().unwrap();
    compare(
        metric(
            "`interrupt_with`, with nothing stopping",
            "ns",
            Target::None,
        ),
        "a watcher thread per call",
        11,
        || nanos_per(20_000, || with_timeout(FAR, guarded)),
        || nanos_per(200, spawned),
    );
}
