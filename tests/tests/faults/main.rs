//! Peers that die, stop, flood and lie. Those in `lab` need root, memory or minutes, and run from
//! the lab's `faults` suite.

mod absence;
mod answers;
mod bounds;
mod calls;
mod connections;
mod containers;
mod deadlines;
mod echo;
mod exits;
mod fairness;
mod floods;
mod fuzz;
mod garbage;
mod kills;
mod lab;
mod manners;
mod meddling;
mod memory;
mod misuse;
mod promises;
#[cfg(address_sanitizer)]
mod sanitizer;
mod servers;
mod silence;
mod soak;
mod topics;
mod waiting;
mod whole_api;

tautline_tests::roles![
    absence::thread_counter,
    bounds::crowd,
    bounds::overrun,
    calls::busy_client,
    calls::server,
    calls::survivor,
    connections::churn,
    fairness::staller,
    promises::forking_sender,
    promises::hasty_sender,
    whole_api::actor,
    containers::short_of_descriptors,
    containers::crowded,
    containers::without_cma,
    containers::without_locked_memory,
    echo::echo,
    exits::last_words,
    floods::flooded,
    floods::flooder,
    garbage::scribbler,
    kills::survivor,
    kills::victim,
    kills::window_owner,
    lab::firewalls::sink,
    lab::giant,
    manners::forker,
    manners::guest,
    manners::without_system_calls,
    meddling::calls,
    meddling::local_topics,
    meddling::relayed_topics,
    memory::allocator,
    memory::forking_allocator,
    memory::limited_allocator,
    misuse::logging_badly,
    servers::client,
    servers::server,
    soak::node::node,
    topics::crowded_publisher,
    topics::forking_subscriber,
    topics::holder,
    topics::survivor,
    topics::wayward_publisher,
    topics::wayward_subscriber,
];
